"""Tools that list, read and write the files under a set of allowed directories."""

import mimetypes
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from needle.declaration import Tool
from needle.declaration.approval import ApprovalOption
from needle.errors import ToolError, UsageError
from needle.tools import documents
from needle.tools.paths import open_directory, resolve_within
from needle.workers import threads

MAX_BYTES = 20 << 20
NAMES_PER_PART = 200


def tools(
    folders: Iterable[str | os.PathLike[str]], *, approval: ApprovalOption = True
) -> list[Tool[..., Any]]:
    """Return the tools `list_files`, `read_file` and `write_file`.

    Args:
        folders: The directories that the tools may access. A relative path is resolved against
            the first one.
        approval: The `approval` option of `write_file`.
    """
    file_tools = _FileTools([folders] if isinstance(folders, str | os.PathLike) else folders)
    list_description = "List the files in a folder."
    if len(file_tools.roots) > 1:
        list_description += f" Folders: {', '.join(map(str, file_tools.roots))}"
    return [
        Tool(fn=file_tools.list_files, description=list_description, read_only=True),
        Tool(fn=file_tools.read_file, read_only=True),
        Tool(fn=file_tools.write_file, sequential=True, approval=approval),
    ]


class _FileTools:
    """The tools' functions. The model reads their names, parameters and docstrings."""

    def __init__(self, directories: Iterable[str | os.PathLike[str]]) -> None:
        self.roots = [
            Path(directory).expanduser().resolve() for directory in directories if directory
        ]
        if not self.roots:
            raise UsageError("folders must contain at least one directory.")
        for root in self.roots:
            if not root.is_dir():
                raise UsageError(f"folders contains {root}, which is not a directory.")

    def list_files(self, folder: str = ".", part: documents.PartNumber = 1) -> dict[str, Any]:
        with (
            self._resolve_path(folder) as resolved_path,
            open_directory(resolved_path) as directory_fd,
        ):
            readable_fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory_fd)
            try:
                with os.scandir(readable_fd) as entries:
                    names = sorted(map(_format_entry, entries))
            finally:
                os.close(readable_fd)
        start, end = (part - 1) * NAMES_PER_PART, part * NAMES_PER_PART
        if end < len(names):
            return {"next_part": part + 1, "files": names[start:end]}
        return {"files": names[start:]}

    async def read_file(self, path: str, part: documents.PartNumber = 1) -> dict[str, Any]:
        """Read a text file or a PDF."""
        data = await threads.run_in_thread(partial(self._read_bytes, path))
        # HTML is returned as source text, so that the model can edit it and write it back.
        is_pdf = mimetypes.guess_type(path)[0] == "application/pdf"
        document = await documents.parse_document(
            data, "application/pdf" if is_pdf else "text/plain", part
        )
        return {key: value for key, value in document.items() if key != "title"}

    def write_file(self, path: str, text: str, overwrite: bool = False) -> str:
        """Write text to a file."""
        data = text.encode()
        with (
            self._resolve_path(path) as resolved_path,
            open_directory(resolved_path.parent, create=True) as directory_fd,
        ):
            mode = None
            with suppress(FileNotFoundError):
                mode = os.stat(
                    resolved_path.name or ".", dir_fd=directory_fd, follow_symlinks=False
                ).st_mode
            if mode is not None and stat.S_ISDIR(mode):
                raise ToolError(f"{path} is a folder.")
            if mode is None:
                _create_file(directory_fd, resolved_path.name, data, mode=None)
            elif overwrite:
                _replace_file(directory_fd, resolved_path.name, data, mode)
            else:
                raise ToolError(f"{path} exists, and was left as it is. overwrite replaces it.")
        return f"Wrote {len(data):,} bytes to {path}."

    def _read_bytes(self, path: str) -> bytes:
        with (
            self._resolve_path(path) as resolved_path,
            open_directory(resolved_path.parent) as directory_fd,
        ):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a pipe would block.
            descriptor = os.open(resolved_path.name or ".", flags, dir_fd=directory_fd)
            try:
                file_status = os.fstat(descriptor)
                if not stat.S_ISREG(file_status.st_mode):
                    raise ToolError(f"{path} is not a file.")
                if file_status.st_size > MAX_BYTES:
                    raise ToolError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read()
            finally:
                os.close(descriptor)

    @contextmanager
    def _resolve_path(self, path: str) -> Iterator[Path]:
        """Yield the resolved `path`, and convert any `OSError` in the block to `ToolError`."""
        try:
            yield resolve_within(path, self.roots)
        except PermissionError:
            raise ToolError(
                f"There is no permission for {path}. A Mac grants it in "
                "System Settings > Privacy & Security > Files & Folders."
            ) from None
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from None


def _format_entry(entry: os.DirEntry[str]) -> str:
    return f"{entry.name}/" if entry.is_dir(follow_symlinks=False) else entry.name


def _create_file(directory_fd: int, name: str, data: bytes, mode: int | None) -> None:
    """Create a file with `data`, and remove it if the write fails.

    Raise `FileExistsError` if `name` exists, even as a symbolic link.
    """
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=directory_fd)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if mode is not None and stat.S_ISREG(mode):
                os.fchmod(descriptor, stat.S_IMODE(mode))
            file.write(data)
    except BaseException:
        os.unlink(name, dir_fd=directory_fd)
        raise


def _replace_file(directory_fd: int, name: str, data: bytes, mode: int) -> None:
    """Replace a file atomically. Other hard links to it keep the old content."""
    temporary_name = f".needle-{os.urandom(8).hex()}"
    _create_file(directory_fd, temporary_name, data, mode)
    try:
        os.replace(temporary_name, name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
    except BaseException:
        os.unlink(temporary_name, dir_fd=directory_fd)
        raise
