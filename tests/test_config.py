import pytest

from benchmarks.harness import REPOSITORY_ROOT
from sparkrec import config
from sparkrec.errors import InputError
from sparkrec.evaluation import grid
from tests.helpers import build_cli_command, run_process


def test_set_overrides_config_file_and_method_selects_defaults():
    config_file = REPOSITORY_ROOT / "conf/paper-filmtrust.toml"
    overrides = config.read_settings(config_file, ["weights.gamma=0.25", " seed = 7"])
    settings = config.build_settings(overrides)
    assert (settings.graph.threshold, settings.communities.count) == (7, 5)
    assert (settings.weights.gamma, settings.seed, settings.communities.fuzziness) == (0.25, 7, 2)
    assert config.build_settings().communities.fuzziness is None
    assert config.build_settings(config.tomllib.loads(settings.to_toml())) == settings


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("weights.gama=1", "'weights.gamma'"),
        ("gamma=1", "'weights.gamma'"),
        ("communities.fuzziness=1", "greater than 1"),
        ("communities.fuzziness=0.8", "greater than 1"),
        ("communities.count=2.5", "valid integer"),
        ("weights.gamma=nan", "finite number"),
        ("communities.enabled=maybe", "valid boolean"),
        ("method=als", "'hybrid' or 'paper'"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_invalid_setting_raises_input_error(assignment, message):
    with pytest.raises(InputError, match=message):
        config.build_settings(config.read_settings(None, [assignment]))


def test_find_unused_keys_depends_on_method_and_feedback():
    overrides = {"baseline.rank": 4, "prediction": {"center": "user_mean"}, "graph.edges": 5}
    assert config.find_unused_keys(overrides, config.build_settings()) == ["prediction.center"]
    paper_settings = config.build_settings({"method": "paper"})
    assert config.find_unused_keys(overrides, paper_settings) == ["baseline.rank", "graph.edges"]
    implicit_settings = config.build_settings({"feedback": "implicit"})
    assert "baseline.rank" in config.find_unused_keys(overrides, implicit_settings)


def test_expand_grid_returns_validated_cartesian_product():
    trials = grid.expand_grid({"seed": 4}, ["weights.gamma=0,1", "method=paper,hybrid"])
    expected = [(0, "paper"), (0, "hybrid"), (1, "paper"), (1, "hybrid")]
    assert [tuple(overrides.values()) for overrides, _ in trials] == expected
    assert {settings.seed for _, settings in trials} == {4}
    with pytest.raises(InputError, match="greater than or equal to 0"):
        grid.expand_grid({}, ["weights.gamma=1,-1"])


def test_settings_error_imports_neither_pyspark_nor_numpy():
    command = build_cli_command("train", "--ratings", "r", "--model", "m", "--set", "sed=1")
    process = run_process(command[0], "-X", "importtime", *command[1:])
    assert process.returncode == 2
    assert process.stderr.endswith("The nearest known one is 'seed'.\n")
    assert "pyspark" not in process.stderr
    assert "numpy" not in process.stderr


def test_missing_java_prints_single_line_error(tmp_path):
    command = build_cli_command("train", "--ratings", "r", "--model", "m")
    process = run_process("env", f"JAVA_HOME={tmp_path}", *command)
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1
    assert "Java 17" in process.stderr
