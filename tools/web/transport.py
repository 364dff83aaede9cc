"""An httpx transport that checks a host's addresses as it connects.

It connects to exactly the addresses that it checked, so DNS rebinding cannot bypass the check.
httpx's own transport has no parameter for a network backend, so this one wraps httpcore directly.
"""

from collections.abc import AsyncIterator, Generator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import httpcore
import httpx

from needle.connections import get_ssl_context
from needle.errors import ToolError
from needle.tools.web.addresses import Resolver, is_public_address

CONNECT_TIMEOUT = 3.0  # For each of a host's addresses except the last.

_HTTPCORE_ERRORS = (
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.TimeoutException,
    httpcore.UnsupportedProtocol,
)


class AddressCheckingTransport(httpx.AsyncBaseTransport):
    """Resolves each host with `resolver`, and connects only if all of its addresses are public.

    `allow_private` disables the check. A request raises `ToolError` if its host is not found or is
    refused. Connections are pooled, and certificates are verified, by host name.
    """

    def __init__(self, resolver: Resolver, *, allow_private: bool) -> None:
        self._connection_pool = httpcore.AsyncConnectionPool(
            ssl_context=get_ssl_context(),
            max_connections=None,
            max_keepalive_connections=32,
            keepalive_expiry=5,
            network_backend=_AddressCheckingBackend(resolver, allow_private=allow_private),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        core_request = httpcore.Request(
            request.method,
            httpcore.URL(scheme=url.scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=await request.aread() or None,
            extensions=request.extensions,
        )
        with _translate_errors():
            response = await self._connection_pool.handle_async_request(core_request)
        return httpx.Response(
            response.status,
            headers=response.headers,
            stream=_ResponseStream(response),
            extensions=response.extensions,
        )

    async def aclose(self) -> None:
        await self._connection_pool.aclose()


class _AddressCheckingBackend(httpcore.AnyIOBackend):
    def __init__(self, resolver: Resolver, *, allow_private: bool) -> None:
        self._resolver = resolver
        self._allow_private = allow_private

    async def connect_tcp(  # type: ignore[override]
        self, host: str, port: int, **options: Any
    ) -> httpcore.AsyncNetworkStream:
        try:
            addresses = list(dict.fromkeys(await self._resolver(host)))
        except OSError, ValueError:
            addresses = []
        if not addresses:
            raise ToolError(f"The host {host} was not found.")
        if not (self._allow_private or all(map(is_public_address, addresses))):
            raise ToolError(f"Refused: {host} is a loopback, private or link-local address.")
        for address in addresses[:-1]:
            with suppress(httpcore.ConnectError), anyio.move_on_after(CONNECT_TIMEOUT):
                return await super().connect_tcp(address, port, **options)
        return await super().connect_tcp(addresses[-1], port, **options)


class _ResponseStream(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _translate_errors():
            async for chunk in self._response.aiter_stream():
                yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()


@contextmanager
def _translate_errors() -> Generator[None]:
    """Raise each of httpcore's errors as the httpx error of the same name."""
    try:
        yield
    except _HTTPCORE_ERRORS as error:
        error_class = getattr(httpx, type(error).__name__, httpx.TransportError)
        raise error_class(str(error)) from error
