"""Hostname matching in egress policies, and parsing of arbitrary packets and DNS queries."""

import dns.message
import dns.rcode
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from agentenv.network import dns_proxy, packets
from agentenv.network.policy import DENY_ALL_POLICY, EgressPolicy

DENY_ALL_ENTRIES = DENY_ALL_POLICY.denylist


@pytest.mark.parametrize(
    ("hostname", "is_allowed"),
    [
        ("x.com", True),
        ("X.COM.", True),
        ("a.x.com", False),
        ("a.b.y.org", True),
        ("y.org", False),
        ("ay.org", False),
        ("a.y.org.evil.net", False),
        (r"a\.b.y.org", False),
        ("*.y.org", False),
        ("", False),
    ],
)
def test_wildcard_matches_subdomains_of_any_depth_but_not_apex(hostname, is_allowed):
    policy = EgressPolicy(("x.com", "*.Y.org."), DENY_ALL_ENTRIES)
    assert policy.is_hostname_allowed(hostname) == policy.can_resolve(hostname) == is_allowed


def test_dns_servers_require_allowed_domain_and_empty_list_disables_dns():
    server_address = "192.0.2.1"
    policy_with_domain = EgressPolicy(("x.com",), DENY_ALL_ENTRIES, dns_servers=(server_address,))
    assert policy_with_domain.is_address_allowed(server_address)
    policy_without_domain = EgressPolicy((), DENY_ALL_ENTRIES, dns_servers=(server_address,))
    assert not policy_without_domain.is_address_allowed(server_address)
    assert not EgressPolicy(("x.com",), DENY_ALL_ENTRIES, dns_servers=()).can_resolve("x.com")


@given(st.integers(5, 15), st.sampled_from([1, 6, 17, 47]), st.binary(max_size=90))
def test_arbitrary_packet_is_dropped_or_yields_replies_within_mtu(header_words, protocol, payload):
    header = bytearray(4 * header_words)
    header[0] = 0x40 | header_words
    header[9] = protocol
    if parsed_packet := packets.parse_packet(bytes(header) + payload):
        flow_key, data = parsed_packet
        for build_packet in (
            packets.build_reset_packet,
            packets.build_syn_packet,
            packets.build_reply_packet,
        ):
            assert all(20 < len(fragment) <= 1500 for fragment in build_packet(flow_key, data))


@given(st.integers(0, 40), st.binary(max_size=20))
def test_mutated_dns_query_is_refused_or_dropped_under_deny_all_policy(offset, replacement):
    valid_query = dns.message.make_query("a.example", "A", use_edns=0).to_wire()
    query = valid_query[:offset] + replacement + valid_query[offset + len(replacement) :]
    try:
        response = trio.run(
            lambda: dns_proxy.resolve_query(query, DENY_ALL_POLICY.can_resolve, over_udp=True)
        )
    except OSError:
        return
    assert response[:2] == query[:2]  # These bytes are the message ID.
    assert response[3] & 15 == dns.rcode.REFUSED
