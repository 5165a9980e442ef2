"""Host names and addresses."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address


def parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    """Parse an IP address with optional brackets. Returns None for a host name."""
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address."""
    address = parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def format_address(host: str, port: int) -> str:
    """Return `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def find_free_port() -> int:
    """Return a loopback port on which nothing is listening."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
