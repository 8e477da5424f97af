"""Tests of reading mapped, corrupt, incomplete and inaccessible model files, without Spark."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, make_dataclass

import numpy as np
import psutil
import pyarrow as pa
import pytest

from sparkrec import config
from sparkrec.errors import InputError
from sparkrec.model import array_files, parquet_files
from sparkrec.model.locations import LocalLocation
from sparkrec.model.model import Model
from sparkrec.model.store import ModelStore

PART_COUNT = 200


@pytest.fixture
def model(tmp_path):
    store = ModelStore(LocalLocation(tmp_path / "model"))
    directory = store.directories.allocate_directory("stage", "0")
    artifacts = {"table": pa.table({"item": ["a"]}), "arrays": {"values": np.arange(3)}}
    Model(store, config.build_settings(), {}, {}).save_artifacts(directory, artifacts)
    (directory.local_path / "users").mkdir()
    for index in range(PART_COUNT):
        parquet_files.write_table(
            pa.table({"index": [index]}),
            directory.local_path / parquet_files.format_part_name("users", index),
        )
    record = store.directories.commit_directory(directory, {})
    return Model(store, config.build_settings(), {}, {"stage": record})


def assert_readable(model):
    def read_index(block_index):
        block_files = model.open_local_block(["stage/users"], block_index)
        return block_files.read_table("stage/users")["index"][0].as_py()

    assert model.load_artifact("stage", "table", pa.Table)["item"].to_pylist() == ["a"]
    assert model.load_artifact("stage", "arrays", dict)["values"].tolist() == [0, 1, 2]
    block_indices = [0] * 20 + list(range(PART_COUNT))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_index, block_indices)) == block_indices
    assert not model.open_local_block(["stage/users"], PART_COUNT)


def test_mapped_files_are_readable_after_deletion_and_hold_no_descriptor(model):
    descriptor_count = psutil.Process().num_fds()
    model.open_files()
    assert psutil.Process().num_fds() <= descriptor_count
    shutil.rmtree(model.store.root.local_path)
    assert_readable(pickle.loads(pickle.dumps(model)))
    assert_readable(model)


def test_open_files_raises_input_error_for_deleted_files(model):
    shutil.rmtree(model.store.directories.get_location(model.stage_records["stage"]).local_path)
    with pytest.raises(InputError, match="cleaned up"):
        model.open_files()


@pytest.mark.parametrize(
    "file_name", ["table.parquet", "arrays.npz", parquet_files.format_part_name("users", 0)]
)
def test_bit_flip_in_any_byte_raises_input_error(model, file_name):
    file = model.store.directories.get_location(model.stage_records["stage"]).local_path / file_name
    content = file.read_bytes()
    readers = {
        "table.parquet": lambda: model.load_artifact("stage", "table", pa.Table),
        "arrays.npz": lambda: model.load_artifact("stage", "arrays", dict),
    }
    block_files = model.open_local_block(["stage/users"], 0)
    for index in range(len(content)):
        corrupt_content = bytearray(content)
        corrupt_content[index] ^= 1 << index % 8
        file.write_bytes(corrupt_content)
        with pytest.raises(InputError, match="damaged"):
            readers.get(file_name, lambda: block_files.read_table("stage/users"))()


def test_block_file_checksum_is_verified_once(model, monkeypatch):
    verified_checksums = []
    monkeypatch.setattr(
        parquet_files, "require_checksum", lambda _, checksum: verified_checksums.append(checksum)
    )
    block_files = model.open_local_block(["stage/users"], 0)
    assert block_files.read_table("stage/users") == block_files.read_table("stage/users", "index")
    assert len(verified_checksums) == 1


def test_read_error_names_model_directory_that_task_cannot_access(model):
    block_files = parquet_files.BlockFiles(
        {"users": model.get_table_files("stage/users")[0].local_path}
    )
    shutil.rmtree(model.store.root.local_path)
    with pytest.raises(InputError, match=f"{model.store.root} .* every executor"):
        block_files.read_table("users")


@dataclass
class NestedState:
    storage_keys = ("weights",)

    item_weights: np.ndarray | None


@dataclass
class StoredState:
    storage_keys = ("inner", "count")

    nested_state: NestedState | None
    item_count: int


@pytest.mark.parametrize("value", [StoredState(None, 1), StoredState(NestedState(None), 2)])
def test_none_is_stored_explicitly(tmp_path, value):
    array_files.save_arrays(value, tmp_path / "value.npz")
    assert array_files.load_arrays(StoredState, tmp_path / "value.npz") == value


def test_missing_storage_key_raises_value_error(tmp_path):
    arrays = {"count": 1, "inner": {"item_weights": np.ones(2)}}
    array_files.save_arrays(arrays, tmp_path / "value.npz")
    with pytest.raises(ValueError, match=r"inner\.weights"):
        array_files.load_arrays(StoredState, tmp_path / "value.npz")


def test_stored_file_loads_after_fields_are_renamed(tmp_path):
    file = tmp_path / "value.npz"
    array_files.save_arrays(StoredState(NestedState(np.ones(2)), 3), file)
    assert array_files.load_arrays(dict, file).keys() == {"inner.weights", "count"}
    renamed_type = make_dataclass(
        "RenamedState",
        [("child", NestedState), ("row_count", int)],
        namespace={"storage_keys": StoredState.storage_keys},
    )
    loaded = array_files.load_arrays(renamed_type, file)
    assert (loaded.child.item_weights.tolist(), loaded.row_count) == ([1, 1], 3)


@pytest.mark.parametrize("keys", [None, "ab", ("a",), ("a", "a"), ("a", "b", "c")])
def test_invalid_storage_keys_raise_type_error(tmp_path, keys):
    file, namespace = tmp_path / "value.npz", {"storage_keys": keys} if keys else {}
    invalid_type = make_dataclass("InvalidState", [("a", int), ("b", int)], namespace=namespace)
    with pytest.raises(TypeError, match=r"InvalidState\.storage_keys"):
        array_files.save_arrays(invalid_type(1, 2), file)
    array_files.save_arrays({"a": 1, "b": 2}, file)
    with pytest.raises(TypeError, match=r"InvalidState\.storage_keys"):
        array_files.load_arrays(invalid_type, file)
