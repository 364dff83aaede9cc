"""The file tools, and their confinement to the allowed directories."""

import os
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest

from needle.errors import ToolError, UsageError
from needle.tools import files
from tests.test_web import make_pdf


@pytest.fixture
def root(tmp_path):
    (directory := tmp_path / "home").mkdir()
    (tmp_path / "home2").mkdir()
    (tmp_path / "home2" / "secret").write_text("hunter2")
    (directory / "link").symlink_to(tmp_path / "home2")
    (directory / "dangling").symlink_to(tmp_path / "home2" / "new")
    return directory


async def test_files_are_written_listed_and_read(root):
    list_files, read_file, write_file = files.tools([root])
    write_file("a/b.txt", "é")
    with pytest.raises(ToolError, match="exists"):
        write_file("a/b.txt", "lost")
    (root / "a" / "c.pdf").write_bytes(make_pdf("", "Soup"))
    assert (list_files()["files"], list_files("a")["files"]) == (
        ["a/", "dangling", "link"],
        ["b.txt", "c.pdf"],
    )
    assert [await read_file(root / "a" / "b.txt"), await read_file("a/c.pdf")] == [
        {"content": "é"},
        {"content": "Soup\n\n"},
    ]
    assert [tool.needs_approval({}) for tool in (list_files, read_file, write_file)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_text_is_decoded_and_line_endings_are_preserved(root, encoding):
    (root / "a").write_text("Le café est très bon.\n", encoding=encoding, newline="\r\n")
    _, read_file, _ = files.tools(root)
    assert await read_file("a") == {"content": "Le café est très bon.\r\n"}


@pytest.mark.parametrize(
    "path", ["../home2/secret", "link/secret", "link/../x", "dangling", "{}2/x"]
)
async def test_paths_outside_the_allowed_directories_are_rejected(root, path):
    list_files, read_file, write_file = files.tools([root])
    path = path.format(root)
    for operation in list_files, lambda path: write_file(path, "x", overwrite=True):
        with pytest.raises(ToolError, match="outside"):
            operation(path)
    with pytest.raises(ToolError, match="outside"):
        await read_file(path)


async def test_hard_links_fifos_and_missing_paths(root):
    _, read_file, write_file = files.tools([root])
    (root / "hard").hardlink_to(secret := root.with_name("home2") / "secret")
    secret.chmod(0o600)
    write_file("hard", "mine", overwrite=True)
    assert (secret.read_text(), (root / "hard").stat().st_mode & 0o777) == ("hunter2", 0o600)
    os.mkfifo(root / "pipe")
    for path, cause in ("pipe", "not a file"), ("none", "No such file"):
        with pytest.raises(ToolError, match=cause):
            await read_file(path)
    with pytest.raises(UsageError, match="not a directory"):
        files.tools([root / "none"])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('Put `<meta charset="iso-8859-1">` first. Grüße', "utf-8"),
        ('<?xml version="1.0" encoding="koi8-r"?> é', "utf-8"),
        ("plain\n" * 100 + "é", "utf-8"),
        ("Müller,Zürich", "cp1252"),
        ("名前,住所\r\n山田,東京都", "shift_jis"),
        ("Привет, мир", "cp1251"),
    ],
)
async def test_encoding_is_detected_from_the_bytes(root, text, encoding):
    (root / "a.md").write_bytes(text.encode(encoding))
    _, read_file, _ = files.tools(root)
    assert await read_file("a.md") == {"content": text}


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("Screenshot at 9.41.00\u202fAM.txt", "Screenshot at 9.41.00 AM.txt"),
        (unicodedata.normalize("NFD", "Café/がく.txt"), "Café/がく.txt"),
        ("Ana\u2019s Mac/notes.txt", "Ana's Mac/notes.txt"),
    ],
)
async def test_typed_name_matches_an_equivalent_unicode_name(root, stored, typed):
    _, read_file, write_file = files.tools(root)
    (root / stored).parent.mkdir(exist_ok=True)
    (root / stored).write_text("old")
    assert await read_file(typed) == {"content": "old"}
    write_file(typed, "new", overwrite=True)
    assert (root / stored).read_text() == "new"


@pytest.mark.parametrize("swapped", ["sub", "sub/secret"])
async def test_symlink_created_after_the_path_check_is_not_followed(root, monkeypatch, swapped):
    list_files, read_file, write_file = files.tools(root)
    outside_directory, is_relative_to = root.with_name("home2"), Path.is_relative_to

    def check_then_swap(path, root):
        (root / swapped).rename(root / os.urandom(4).hex())
        (root / swapped).symlink_to(outside_directory / swapped[4:])
        return is_relative_to(path, root)

    async def run_with_swap(operation):
        if (root / "sub").exists():
            (root / "sub").rename(root / os.urandom(4).hex())
        (root / "sub").mkdir()
        (root / "sub" / "secret").write_text("inside")
        with monkeypatch.context() as patch, suppress(ToolError):
            patch.setattr(Path, "is_relative_to", check_then_swap)
            return await operation() if operation is read_secret else operation()

    async def read_secret():
        return await read_file("sub/secret")

    assert await run_with_swap(read_secret) is None
    await run_with_swap(lambda: write_file("sub/secret", "changed", overwrite=True))
    assert (await run_with_swap(lambda: list_files("sub")) is None) == (swapped == "sub")
    assert [path.read_text() for path in outside_directory.iterdir()] == ["hunter2"]
