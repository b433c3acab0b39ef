"""Egress control: each sandbox's policy, which clients set, and the operator's host-wide filter.

A destination must be allowed by both.
"""

import functools
import ipaddress
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated

from attrs import frozen

from agentenv.errors import InvalidArgumentError
from agentenv.network import netlink
from agentenv.validation import json_key

MAX_POLICY_ENTRIES = 1000
MAX_DNS_SERVERS = 10

_ALL_ADDRESSES = IPv4Network("0.0.0.0/0")
_HOSTNAME_PATTERN = re.compile(r"(?=.{1,253}$)([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z][a-z0-9-]{0,62}")
_PRIVATE_NETWORKS = [
    *map(IPv4Network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")),
    *map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")),
    # Cloud providers run internal services at these addresses.
    *map(IPv4Network, ("192.0.0.0/24", "168.63.129.16")),
]


def _parse_network(entry: str) -> IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return None


def _normalize_hostname(hostname: str) -> str:
    return hostname.lower().removesuffix(".")


@frozen
class EgressPolicy:
    """A sandbox's egress rules, with the entries exactly as the client sent them.

    `allowlist` takes precedence over `denylist`, and a destination in neither is allowed.
    """

    allowlist: Annotated[tuple[str, ...], json_key("allow")] = ()
    denylist: Annotated[tuple[str, ...], json_key("deny")] = ()
    dns_servers: Annotated[tuple[str, ...] | None, json_key("dns_servers")] = None
    """The addresses that are also allowed if `allowlist` has a domain."""

    def validate(self) -> None:
        """Raise `InvalidArgumentError` if a list is too long or has an invalid entry."""
        for field_name, entries, max_count in (
            ("allowOut", self.allowlist, MAX_POLICY_ENTRIES),
            ("denyOut", self.denylist, MAX_POLICY_ENTRIES),
            ("dnsServers", self.dns_servers or (), MAX_DNS_SERVERS),
        ):
            if len(entries) > max_count:
                raise InvalidArgumentError(
                    f"{field_name} can have {max_count} entries at most, not {len(entries)}"
                )
        for entry in self.denylist:
            if not _parse_network(entry):
                raise InvalidArgumentError(
                    f"denyOut accepts only addresses and CIDR ranges, not {entry!r:.100}"
                )
        for entry in self.dns_servers or ():
            if "/" in entry or not isinstance(_parse_network(entry), IPv4Network):
                raise InvalidArgumentError(
                    f"dnsServers accepts only IPv4 addresses, not {entry!r:.100}"
                )
        for domain in self.allowed_domains:
            if not _HOSTNAME_PATTERN.fullmatch(domain.removeprefix("*.")):
                raise InvalidArgumentError(
                    f"allowOut entry {domain!r:.100} is not an address, CIDR range or domain"
                )
        if self.allowed_domains and _ALL_ADDRESSES not in self._denied_networks:
            raise InvalidArgumentError(
                f"a domain in allowOut needs {_ALL_ADDRESSES} (ALL_TRAFFIC) in denyOut"
            )

    @functools.cached_property
    def allowed_domains(self) -> frozenset[str]:
        """The normalized `allowlist` entries that are not addresses or CIDR ranges."""
        return frozenset(
            _normalize_hostname(entry) for entry in self.allowlist if not _parse_network(entry)
        )

    @functools.cached_property
    def _allowed_networks(self) -> list[IPv4Network]:
        if self.allowed_domains and self.dns_servers:
            return _parse_ipv4_networks(self.allowlist + self.dns_servers)
        return _parse_ipv4_networks(self.allowlist)

    @functools.cached_property
    def _denied_networks(self) -> list[IPv4Network]:
        return _parse_ipv4_networks(self.denylist)

    def is_address_allowed(self, address: str) -> bool:
        """Return whether the policy allows the IPv4 `address`, regardless of any hostname."""
        if _contains_address(self._allowed_networks, address):
            return True
        return not _contains_address(self._denied_networks, address)

    def is_hostname_allowed(self, hostname: str) -> bool:
        """Return whether `hostname` is valid and in `allowed_domains`.

        The entry `*.example.com` matches subdomains of any depth, but not `example.com`.
        """
        normalized_hostname = _normalize_hostname(hostname)
        labels = normalized_hostname.split(".")
        wildcards = (".".join(["*", *labels[index:]]) for index in range(1, len(labels)))
        is_listed = not self.allowed_domains.isdisjoint([normalized_hostname, *wildcards])
        return is_listed and bool(_HOSTNAME_PATTERN.fullmatch(normalized_hostname))

    def can_resolve(self, hostname: str) -> bool:
        """Return whether the gateway may resolve `hostname` for the guest.

        A DNS query can exfiltrate data, so a policy that denies all addresses resolves only
        `allowed_domains`, and nothing at all if `dns_servers` is empty.
        """
        if _ALL_ADDRESSES not in self._denied_networks or _ALL_ADDRESSES in self._allowed_networks:
            return True
        return self.dns_servers != () and self.is_hostname_allowed(hostname)


ALLOW_ALL_POLICY = EgressPolicy()
DENY_ALL_POLICY = EgressPolicy(denylist=(str(_ALL_ADDRESSES),))


def _parse_ipv4_networks(entries: Iterable[str]) -> list[IPv4Network]:
    """Return the merged IPv4 networks in `entries`. IPv6 is ignored, because guests have none."""
    networks = map(_parse_network, entries)
    ipv4_networks = (network for network in networks if isinstance(network, IPv4Network))
    return list(ipaddress.collapse_addresses(ipv4_networks))


def _contains_address(networks: list[IPv4Network], address: str) -> bool:
    parsed_address = IPv4Address(address)
    return any(parsed_address in network for network in networks)


class HostEgressFilter:
    """Blocks private ranges and the host for every sandbox, except for `allowed_networks`."""

    def __init__(self, allowed_networks: Iterable[str]) -> None:
        self._allowed_networks = [IPv4Network(entry, strict=False) for entry in allowed_networks]

    def is_address_allowed(self, address: str) -> bool:
        """Return whether guests may connect to `address`. Raise `OSError` if it has no route.

        An address of the host is allowed only if it is listed individually, never by a range.
        """
        if IPv4Network(address) in self._allowed_networks:
            return True
        is_in_allowed_range = _contains_address(self._allowed_networks, address)
        if not is_in_allowed_range and _contains_address(_PRIVATE_NETWORKS, address):
            return False
        return netlink.is_remote_address(address)
