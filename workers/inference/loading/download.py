"""Locating a model's files. A model that is complete on disk needs no network access."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from needle.errors import DownloadError, ModelLoadError, ModelNotFoundError, describe_error
from needle.messages import Progress

# The top-level files that mlx-lm reads. Code is never downloaded.
_FILE_PATTERNS = ("*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja")
_NOT_FOUND_STATUS_CODES = (401, 403, 404)


def locate_model(
    name: str, report: Callable[[Progress], None], nested_files: Sequence[str] = ()
) -> Path:
    """Return the directory of the model's files, after downloading them if necessary.

    Args:
        name: An absolute path or a hub id.
        report: Receives the download's progress, and may raise to cancel it.
        nested_files: Files in subdirectories, which are downloaded too if the model has them.
    """
    model_directory = Path(name)
    if model_directory.is_absolute():
        if not model_directory.is_dir():
            raise ModelNotFoundError(
                f"There is no directory {name}. Give a model's directory or hub id."
            )
    elif cached_directory := _find_cached_model(name):
        return cached_directory
    else:
        model_directory = _download_model(name, report, nested_files)
    if missing_file := _find_missing_file(model_directory):
        raise ModelLoadError(
            f"The model {name} is incomplete: it has no {missing_file}. "
            "Download it again, or name a model in the format that mlx-lm reads."
        )
    return model_directory


def require_adapter(adapter_directory: Path) -> None:
    """Raise `ModelNotFoundError` unless the directory has an adapter's files."""
    for file_name in "adapter_config.json", "adapters.safetensors":
        if not (adapter_directory / file_name).is_file():
            raise ModelNotFoundError(
                f"There is no {file_name} in {adapter_directory}. "
                "adapter must be the directory that mlx_lm.lora wrote."
            )


def _find_cached_model(name: str) -> Path | None:
    with suppress(OSError, ValueError):
        snapshot = hub.snapshot_download(
            name, local_files_only=True, allow_patterns=list(_FILE_PATTERNS), ignore_patterns="*/*"
        )
        if not _find_missing_file(Path(snapshot)):
            return Path(snapshot)
    return None


def _find_missing_file(model_directory: Path) -> str | None:
    """Return the name or pattern of a required file that is absent, if there is one."""
    patterns = ["config.json", "tokenizer_config.json", "model*.safetensors"]
    with suppress(OSError, ValueError, KeyError):
        index = json.loads((model_directory / "model.safetensors.index.json").read_bytes())
        # Some single-file conversions retain the shard index of their source model.
        if not (model_directory / "model.safetensors").exists():
            patterns += sorted(set(index["weight_map"].values()))
    file_names = [path.name for path in model_directory.iterdir() if path.exists()]
    for pattern in patterns:
        if not any(fnmatch(file_name, pattern) for file_name in file_names):
            return pattern
    return None


def _download_model(
    name: str, report: Callable[[Progress], None], nested_files: Sequence[str]
) -> Path:
    """Download the model's files, and translate the hub's errors into Needle's."""
    try:
        return _download_files(name, _list_file_sizes(name, nested_files), report)
    except ModelLoadError:
        raise
    except Exception as error:
        if _is_not_found(error):
            raise ModelNotFoundError(
                f"{name!r} is neither a directory nor an accessible model on the hub. Check the "
                "spelling, and for a private or gated model run `hf auth login`."
            ) from None
        raise DownloadError(
            f"{name} is not complete on disk, and could not be downloaded "
            f"({describe_error(error).splitlines()[0]}). Check the network and the free disk "
            "space and try again, or name a local directory."
        ) from error


def _is_not_found(error: Exception) -> bool:
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return True
    return (
        isinstance(error, hub_errors.HfHubHTTPError)
        and error.response.status_code in _NOT_FOUND_STATUS_CODES
    )


def _list_file_sizes(name: str, nested_files: Sequence[str]) -> dict[str, int]:
    """Return the size in bytes of each file to download, by its path in the repository."""
    api = hub.HfApi()
    api.model_info(name, timeout=30)  # Offline, this fails immediately while the listing retries.
    sizes = {}
    for entry in api.list_repo_tree(name, recursive=bool(nested_files)):
        patterns = nested_files if "/" in entry.path else _FILE_PATTERNS
        if isinstance(entry, hub.RepoFile) and any(fnmatch(entry.path, each) for each in patterns):
            sizes[entry.path] = entry.size
    if "config.json" not in sizes or not any(path.endswith(".safetensors") for path in sizes):
        raise ModelLoadError(
            f"{name} has no config.json with safetensors weights. Name a model that mlx-lm "
            "reads, such as one from mlx-community."
        )
    return sizes


def _download_files(name: str, sizes: dict[str, int], report: Callable[[Progress], None]) -> Path:
    """Download sequentially, since the hub's thread pool cannot be cancelled and blocks exit."""
    downloaded_bytes, total_bytes = 0, sum(sizes.values())

    class ProgressBar:
        """The part of tqdm's interface that the hub uses. Other methods do nothing."""

        def __init__(self, initial: int = 0, **_: object) -> None:
            self.update(initial)

        def update(self, byte_count: int | None = 1) -> None:
            nonlocal downloaded_bytes
            downloaded_bytes += byte_count or 0
            report(Progress("download", min(downloaded_bytes, total_bytes), total_bytes))

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *_: object) -> None:
            pass

        def __getattr__(self, name: str) -> Callable[..., None]:
            return lambda *_, **__: None

    tqdm_class: Any = ProgressBar
    # The config is last, so that an interrupted download never appears complete.
    for file_name in sorted(sizes, key=lambda file_name: file_name == "config.json"):
        previous_bytes = downloaded_bytes
        path = hub.hf_hub_download(name, file_name, tqdm_class=tqdm_class)
        downloaded_bytes = previous_bytes + sizes[file_name]
        report(Progress("download", downloaded_bytes, total_bytes))
    return Path(path).parent
