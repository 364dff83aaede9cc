"""Extracting the text of a web page or a file, in numbered parts of bounded length."""

import io
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, NotRequired, TypedDict

from pydantic import Field
from w3lib.encoding import html_to_unicode, http_content_type_encoding
lazy import chardet
lazy from pypdf import PdfReader

from needle.channels import ThreadSafeSemaphore
from needle.errors import ToolError
from needle.workers import threads
from needle.workers.failures import CallFailedError
from needle.workers.process import pool
lazy from needle.tools.html_text import extract_text

PART_LENGTH = 6000  # Characters. About a fifth of the smallest default model's context.
type PartNumber = Annotated[int, Field(ge=1)]

_BINARY_MEDIA_PREFIXES = "image/", "audio/", "video/", "font/"
_HTML_SIGNATURES = b"<!doctype html", b"<html"
_MAX_TITLE_LENGTH = 300
_BOUNDARY_SEARCH_LENGTH = 200
_parser_semaphore = ThreadSafeSemaphore(4)


class Document(TypedDict):
    """One part of a document's text. `next_part` is absent from the last part."""

    title: str
    next_part: NotRequired[int]
    content: str


async def parse_document(data: bytes, content_type: str, part: int) -> Document:
    """Return part number `part` of the text in `data`, counting from 1.

    Raises:
        ToolError: If `data` is not text, HTML or PDF, cannot be parsed, or has no such part.
    """
    media_type = content_type.partition(";")[0].strip().lower()
    is_unlabeled_html = not media_type and data[:200].lstrip().lower().startswith(_HTML_SIGNATURES)
    if data.startswith(b"%PDF-") or media_type == "application/pdf":
        document = await _run_parser(partial(_parse_pdf, data, part))
    elif media_type in ("text/html", "application/xhtml+xml") or is_unlabeled_html:
        document = await _run_parser(partial(_parse_html, data, content_type, part))
    elif media_type.startswith(_BINARY_MEDIA_PREFIXES) and not media_type.endswith("+xml"):
        raise _make_binary_error(media_type)
    else:
        document = await threads.run_in_thread(partial(_parse_text, data, content_type, part))
    if part > 1 and not document["content"]:
        raise ToolError(f"There is no part {part}: the text ends before it.")
    return document


async def _run_parser(parse: Callable[[], Document]) -> Document:
    """Run `parse` in a worker process, which a cancellation kills.

    A malicious file can make a parser hold the GIL for minutes.
    """
    await _parser_semaphore.acquire()
    try:
        if getattr(sys, "frozen", False):  # A frozen app has no interpreter to spawn.
            return await threads.run_in_thread(parse)
        return await pool.run_in_process(parse, "the parser")
    except CallFailedError as error:
        raise ToolError(f"The file cannot be read. {error}") from None
    finally:
        _parser_semaphore.release()


def _make_binary_error(media_type: str) -> ToolError:
    return ToolError(
        f"The file is binary ({media_type or 'of no stated type'}), not text, HTML or PDF."
    )


def _decode_text(data: bytes, content_type: str) -> str:
    """Decode `data` with the charset in `content_type`, or else with the detected encoding."""
    encoding = http_content_type_encoding(content_type) or _detect_encoding(data)
    return data.decode(encoding, errors="replace").removeprefix("\ufeff")


def _detect_encoding(data: bytes) -> str:
    detected = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        prefer_superset=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
    )
    return detected["encoding"] or "utf-8"


def _parse_text(data: bytes, content_type: str, part: int) -> Document:
    text = _decode_text(data, content_type)
    if "\0" in text:
        raise _make_binary_error(content_type)
    return _select_part("", [text], part)


def _parse_html(data: bytes, content_type: str, part: int) -> Document:
    title, text = extract_text(
        html_to_unicode(content_type, data, auto_detect_fun=_detect_encoding)[1]
    )
    return _select_part(title, [text], part)


def _parse_pdf(data: bytes, part: int) -> Document:
    pdf = PdfReader(io.BytesIO(data))
    title = str((pdf.metadata and pdf.metadata.title) or "")
    document = _select_part(title, (f"{page.extract_text()}\n\n" for page in pdf.pages), part)
    if part == 1 and not document["content"].strip():
        raise ValueError("The PDF holds no text. It may be a scan.")
    return document


def _select_part(title: str, chunks: Iterable[str], part: int) -> Document:
    """Return one part of the concatenated `chunks`, consuming no more of them than necessary."""
    text, title = "", title[:_MAX_TITLE_LENGTH]
    for chunk in chunks:
        text += chunk
        if len(text) > part * PART_LENGTH:
            break
    start, end = (
        _find_part_boundary(text, (part - 1) * PART_LENGTH),
        _find_part_boundary(text, part * PART_LENGTH),
    )
    if end < len(text):
        return {"title": title, "next_part": part + 1, "content": text[start:end]}
    return {"title": title, "content": text[start:]}


def _find_part_boundary(text: str, offset: int) -> int:
    """Return the position after the last whitespace shortly before `offset`, or else `offset`."""
    if offset >= len(text):
        return offset
    start = max(0, offset - _BOUNDARY_SEARCH_LENGTH)
    whitespace_index = max(text.rfind(" ", start, offset), text.rfind("\n", start, offset))
    return whitespace_index + 1 if whitespace_index >= 0 else offset
