"""Resolving host names, and classifying their IP addresses as public or private."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from ipaddress import IPv4Address, ip_address, ip_network

from needle.workers import threads

# Returns the IP addresses of a host name.
type Resolver = Callable[[str], Awaitable[Sequence[str]]]

_IPV6_GLOBAL_UNICAST = ip_network("2000::/3")
_IPV4_EMBEDDING_NETWORKS = ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")


def is_public_address(address: str) -> bool:
    """Return whether `address` is a globally routable unicast address.

    An IPv4-mapped or NAT64 address is classified by the IPv4 address that it embeds. 6to4 and
    Teredo addresses are never public.
    """
    ip = ip_address(address)
    if isinstance(ip, IPv4Address):
        return ip.is_global and not ip.is_multicast
    if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS):
        return is_public_address(str(IPv4Address(ip.packed[-4:])))
    return ip in _IPV6_GLOBAL_UNICAST and ip.is_global and not ip.sixtofour and not ip.teredo


async def resolve_host(host: str) -> list[str]:
    """Return the IP addresses that the system's resolver reports for `host`."""
    # asyncio's executor would reject the work once the main thread has ended.
    entries = await threads.run_in_thread(
        partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    )
    return [str(socket_address[0]) for *_, socket_address in entries]
