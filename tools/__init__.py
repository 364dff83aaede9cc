"""Built-in tools. The MCP, macOS and file tools are in `mcp`, `macos` and `files`."""

from needle.tools.web.fetch import WebFetch
from needle.tools.web.search import Search

webfetch = WebFetch()
search = Search()

__all__ = ["Search", "WebFetch", "search", "webfetch"]
