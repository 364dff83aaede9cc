"""Converting the result of an MCP tool call to a Python value."""

import base64
import json
from contextlib import suppress
from typing import Any

import mcp_types as types

from needle.errors import ToolError
from needle.rendering import DictWithText, render_result


class Blob:
    """An image, audio clip or file in a result. The model is shown only its MIME type and size."""

    def __init__(self, data: bytes, mime_type: str | None) -> None:
        self.data = data
        self.mime_type = mime_type or "application/octet-stream"

    def __repr__(self) -> str:
        return f"<{self.mime_type}, {len(self.data):,} bytes>"


def convert_result(result: types.CallToolResult) -> Any:
    """Return the structured content, the text, or a list of both and any binary blocks.

    Raise `ToolError` if the server marked `result` as an error, and `ValueError` if a block cannot
    be decoded.
    """
    blocks, structured = (
        [_convert_block(block) for block in result.content],
        result.structured_content,
    )
    is_text_only = all(isinstance(block, str) for block in blocks)
    value: Any = "\n".join(blocks) if is_text_only else blocks
    if structured is not None:
        if not is_text_only:
            value = [*blocks, structured]
        elif _duplicates_structured_content(blocks, structured):
            value = value if result.is_error and blocks else structured
        elif isinstance(structured, dict):
            text, value = value, DictWithText(structured)
            value.text = text
        else:
            value = [value, structured]
    if result.is_error:
        raise ToolError(render_result(value) or "The server gave no reason.")
    return value


def _duplicates_structured_content(texts: list[str], structured: object) -> bool:
    """Return whether `texts` is only the serialized copy of `structured` that servers add."""
    equivalent_values = [structured]
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        equivalent_values.append(structured["result"])
    if not texts or texts in equivalent_values or "\n".join(texts) in equivalent_values:
        return True
    with suppress(ValueError, RecursionError):
        parsed = list(map(json.loads, texts))
        return parsed in equivalent_values or (len(parsed) == 1 and parsed[0] in equivalent_values)
    return False


def _convert_block(block: types.ContentBlock) -> Any:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return Blob(base64.b64decode(block.data), block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return {"uri": str(resource.uri), "text": resource.text}
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            return Blob(base64.b64decode(file.blob), file.mime_type)
    return block.model_dump(mode="json", exclude_none=True)
