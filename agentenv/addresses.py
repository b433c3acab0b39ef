"""The guest network's fixed addresses, and a loopback check. Imports only the standard library."""

from ipaddress import ip_address

GUEST_ADDRESS = "169.254.0.21"
"""The IPv4 address of every guest. It is constant so that a snapshot can run in any namespace."""
GATEWAY_ADDRESS = "169.254.0.22"
"""The IPv4 address of every guest's default gateway."""


def is_loopback_host(host: str | None) -> bool:
    """Return whether `host` is `localhost` or a loopback address, without a DNS lookup."""
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
