"""The `webfetch` tool, which downloads a URL and converts it to text for the model."""

from typing import Any

import anyio
import httpx

from needle.connections import parse_http_url
from needle.declaration import Tool
from needle.declaration.approval import ApprovalOption
from needle.errors import ToolError, require_count, require_seconds
from needle.tools import documents
from needle.tools.web.addresses import Resolver, resolve_host
from needle.tools.web.download import MAX_BYTES, download_url


class WebFetch(Tool[..., Any]):
    """A tool that reads a web page. `needle.tools.webfetch` is an instance with the defaults.

    Args:
        allow_private: Also connect to loopback, private and link-local addresses.
        allow_composed: Do not require approval for a URL that the model composed.
        approval: As for any tool. It applies in addition to the rule for composed URLs.
        timeout: The time limit in seconds for downloading and parsing a page.
        max_bytes: The maximum size of a file, both before and after decompression.
        resolver: An async function that returns a host's addresses. It replaces the system's.
    """

    def __init__(
        self,
        *,
        allow_private: bool = False,
        allow_composed: bool = False,
        approval: ApprovalOption = False,
        timeout: float = 30.0,
        max_bytes: int = MAX_BYTES,
        resolver: Resolver = resolve_host,
    ) -> None:
        require_seconds("timeout", timeout)
        require_count("max_bytes", max_bytes, 1)

        async def webfetch(url: str, part: documents.PartNumber = 1) -> dict[str, Any]:
            """Read a web page, to get its title and its text or to summarize it.

            Args:
                url: The page's address.
                part: The next_part of a long page.
            """
            with anyio.move_on_after(timeout):
                page = await download_url(
                    parse_http_url(url, "url"),
                    allow_private=allow_private,
                    resolver=resolver,
                    max_bytes=max_bytes,
                )
                if not httpx.codes.is_success(page.status):
                    raise ToolError(f"The server answered {page.describe_status()}")
                content_type = page.headers.get("content-type", "")
                return {
                    "url": str(page.url),
                    **await documents.parse_document(page.body, content_type, part),
                }
            raise ToolError(f"The page timed out after {timeout:g} s.")

        super().__init__(fn=webfetch, read_only=True, approval=approval)
        self.is_web = True
        self.url_parameter = None if allow_composed else "url"
