"""Persists the KV of shared prefixes, which contain a system prompt and tools but never a query."""

import hashlib
import logging
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import numpy as np

from needle.workers.inference.arrays import count_bytes, create_byte_array
from needle.workers.inference.cache_files import get_cache_directory
from needle.workers.inference.runners.packed_kv import get_packed_kv
from needle.workers.inference.scheduling.cache import Segment

logger = logging.getLogger("needle.inference")

FORMAT_VERSION = 2
MAX_BYTES = 2 << 30
MIN_TOKENS = 128  # A shorter prefix is as fast to prefill as to read from disk.
_SUFFIX = f".{FORMAT_VERSION}.kv"
_CHECKSUM_BYTES = 4


class DiskCache:
    """Each file has the bytes of a segment's arrays, then their CRC-32. An I/O error is a miss.

    Args:
        model_key: The result of `create_model_key`.
    """

    def __init__(self, model_key: tuple[object, ...]) -> None:
        self._directory = get_cache_directory() / "prefixes"
        self._model_key = FORMAT_VERSION, *model_key
        with suppress(OSError):  # Files of format version 1 may contain a user's private data.
            for path in self._directory.glob("?" * 64 + ".kv"):
                path.unlink(missing_ok=True)

    def restore(self, segment: Segment) -> None:
        """Fill a prefix segment from its file, unless that is missing or corrupt."""
        assert segment.prefix_token_ids
        kv, length = get_packed_kv(segment), len(segment.prefix_token_ids)
        path, arrays, checksum = self._get_path(segment), [], 0
        with suppress(OSError), path.open("rb") as file:
            for blank in kv.create_blank_arrays(length):
                if len(data := file.read(blank.nbytes)) < blank.nbytes:
                    return
                checksum = zlib.crc32(data, checksum)
                arrays.append(create_byte_array(data).view(blank.dtype).reshape(blank.shape))
            # The extra byte detects trailing data.
            if file.read(_CHECKSUM_BYTES + 1) == checksum.to_bytes(_CHECKSUM_BYTES):
                kv.import_arrays(arrays, length)
                segment.tokens = list(segment.prefix_token_ids)
                segment.is_persisted = True
                path.touch()

    def save(self, segment: Segment) -> None:
        """Write a complete prefix segment. Only the first call for a segment has an effect."""
        if segment.is_persisted:
            return
        segment.is_persisted = True
        arrays = get_packed_kv(segment).export_arrays()
        file_size = count_bytes(arrays) + _CHECKSUM_BYTES
        if len(segment.tokens) < MIN_TOKENS or file_size > MAX_BYTES:
            return
        try:
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            self._evict_to_fit(MAX_BYTES - file_size)
            self._write_file(self._get_path(segment), arrays)
        except OSError as error:
            logger.debug("The prefix was not saved: %s", error)

    def _get_path(self, segment: Segment) -> Path:
        dtype = get_packed_kv(segment).allocations[0].pool.arrays[0].dtype
        key = repr((self._model_key, str(dtype), segment.prefix_token_ids))
        return self._directory / f"{hashlib.sha256(key.encode()).hexdigest()}{_SUFFIX}"

    def _write_file(self, path: Path, arrays: list[mx.array]) -> None:
        # The file has mode 0600. It is linked last, so that no reader sees a partial file.
        with tempfile.NamedTemporaryFile(dir=self._directory, suffix=_SUFFIX) as file:
            checksum = 0
            for array in arrays:
                data = np.asarray(mx.contiguous(array).flatten().view(mx.uint8)).data
                checksum = zlib.crc32(data, checksum)
                file.write(data)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))
            file.flush()
            path.unlink(missing_ok=True)
            path.hardlink_to(file.name)

    def _evict_to_fit(self, byte_budget: int) -> None:
        """Delete the least recently used files until the rest take at most `byte_budget`."""
        files = [(path.stat(), path) for path in self._directory.glob(f"*{_SUFFIX}")]
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            byte_budget -= stat.st_size
            if byte_budget < 0:
                path.unlink(missing_ok=True)
