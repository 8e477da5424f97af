"""Collect RDDs whose values may exceed `spark.driver.maxResultSize`, which applies per job."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from pyspark import RDD, CPickleSerializer, StorageLevel

from sparkrec.linalg import sparse

CHUNKS_PER_JOB = 16
_SERIALIZER = CPickleSerializer()


class _ChunkHeader(NamedTuple):
    partition: int
    offset: int
    byte_count: int
    checksum: int


def collect_bounded[Value](values: RDD[Value], job_bytes: int) -> Iterator[Value]:
    """Return `values` in order, with at most `job_bytes` of results per job.

    Small values take one job and no cache. If a partition exceeds its share of `job_bytes`, the
    last stage of `values` runs again, through `collect_in_chunks`.
    """
    partition_bytes = job_bytes // max(values.getNumPartitions(), 1)

    def serialize_if_small(partition: Iterable[Value]) -> list[bytes]:
        payload = _SERIALIZER.dumps(list(partition))
        return [payload if len(payload) <= partition_bytes else b""]

    payloads = values.mapPartitions(serialize_if_small).collect()
    if all(payloads):
        return chain.from_iterable(map(_SERIALIZER.loads, payloads))
    return collect_in_chunks(values, job_bytes)


def collect_in_chunks[Value](values: RDD[Value], job_bytes: int) -> Iterator[Value]:
    """Yield `values` in order: cache them as byte chunks, then fetch `job_bytes` per job."""
    chunk_bytes = job_bytes // CHUNKS_PER_JOB

    def serialize_chunks(
        partition_index: int, partition: Iterable[Value]
    ) -> Iterator[tuple[_ChunkHeader, bytes]]:
        payload = _SERIALIZER.dumps(list(partition))
        for offset in range(0, len(payload), chunk_bytes):
            chunk = payload[offset : offset + chunk_bytes]
            yield _ChunkHeader(partition_index, offset, len(chunk), zlib.crc32(chunk)), chunk

    chunks = values.mapPartitionsWithIndex(serialize_chunks).persist(StorageLevel.DISK_ONLY)
    try:
        headers = chunks.keys().collect()
        batches = sparse.iter_chunks(np.array([header.byte_count for header in headers]), job_bytes)
        fetched_chunks = chain.from_iterable(
            _fetch_chunks(chunks, headers[batch]) for batch in batches
        )
        for _, partition_headers in groupby(headers, attrgetter("partition")):
            yield from _SERIALIZER.loads(
                b"".join([next(fetched_chunks) for _ in partition_headers])
            )
    finally:
        chunks.unpersist()


def _fetch_chunks(
    chunks: RDD[tuple[_ChunkHeader, bytes]], headers: list[_ChunkHeader]
) -> list[bytes]:
    """Fetch the chunks with `headers` in one job. Raise RuntimeError if one has changed."""
    requested_headers = set(headers)
    fetched_chunks = chunks.context.runJob(
        chunks,
        lambda partition: (chunk for header, chunk in partition if header in requested_headers),
        sorted({header.partition for header in headers}),
    )
    if len(fetched_chunks) != len(headers):
        raise RuntimeError(
            "A cached task result was lost, and its checksum changed when Spark recomputed it. "
            "Run the job again."
        )
    return fetched_chunks
