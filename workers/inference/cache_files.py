"""Where Needle keeps what it computes for a model between launches, and under which key."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import platformdirs


def get_cache_directory() -> Path:
    return Path(os.environ.get("NEEDLE_CACHE_DIR") or platformdirs.user_cache_dir("needle"))


def create_model_key(source_directories: Sequence[Path], dtype: str) -> tuple[object, ...]:
    """Return a value that changes with the files of the weights and any adapter, or with MLX."""
    file_metadata = sorted(
        (path.name, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for directory in source_directories
        for path in directory.iterdir()
        if path.suffix in (".json", ".safetensors") and (stat := path.stat())
    )
    versions = [version(package) for package in ("mlx", "mlx-lm")]
    return file_metadata, versions, dtype, str(mx.default_device())
