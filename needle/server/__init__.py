"""The HTTP server behind `needle serve`: OpenAI's API, an agent API and a playground.

Importing this package requires the `server` extra.
"""

from needle.errors import UsageError

try:
    import anycorn  # noqa: F401
    import starlette  # noqa: F401
except ModuleNotFoundError:
    raise UsageError("The server needs its extra: install needle-agents[server].") from None

from needle.server.access import AccessConfig
from needle.server.listen import serve

__all__ = ["AccessConfig", "serve"]
