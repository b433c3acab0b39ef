"""A DNS proxy that forwards guests' queries to the host's resolvers."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import dns.asyncbackend
import dns.asyncquery
import dns.asyncresolver
import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import trio

DNS_PORT = 53
MAX_QUERY_BYTES = 1232
_MIN_UDP_PAYLOAD_BYTES = 512
_MAX_TCP_MESSAGE_BYTES = 0xFFFF
_MAX_NON_EDNS_RCODE = 15
_QUERY_TIMEOUT_SECONDS = 2
_TRIO_BACKEND = dns.asyncbackend.get_backend("trio")


async def _query_host_resolvers(query: dns.message.Message) -> dns.message.Message:
    """Return the first NOERROR or NXDOMAIN response, or else an error response.

    The host's resolver configuration is read for each query, because DHCP and VPNs change it.
    """
    error_response: dns.message.Message | None = None
    with suppress(dns.exception.DNSException, ValueError):
        for server in dns.asyncresolver.Resolver().nameservers:
            with suppress(dns.exception.DNSException, OSError, EOFError, trio.BrokenResourceError):
                response, _ = await dns.asyncquery.udp_with_fallback(
                    query, str(server), _QUERY_TIMEOUT_SECONDS, backend=_TRIO_BACKEND
                )
                if response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
                    return response
                error_response = response
    return error_response or _build_empty_response(query, dns.rcode.SERVFAIL)


def _build_empty_response(
    query: dns.message.Message, rcode: dns.rcode.Rcode
) -> dns.message.Message:
    response = dns.message.make_response(query, recursion_available=True)
    response.set_rcode(rcode)
    return response


async def resolve_query(
    query_bytes: bytes, can_resolve: Callable[[str], bool], *, over_udp: bool
) -> bytes:
    """Return the response to a guest's query, which is REFUSED unless `can_resolve` its name.

    Only the name and record type are forwarded, so no other part of a query can exfiltrate data.

    Raises:
        OSError: `query_bytes` is not a valid query with exactly one question.
    """
    try:
        query = dns.message.from_wire(query_bytes[:MAX_QUERY_BYTES])
        (question,) = query.question
        response = _build_empty_response(query, dns.rcode.REFUSED)
    except dns.exception.DNSException, ValueError:
        raise OSError(f"malformed DNS query of {len(query_bytes)} bytes") from None
    if (
        question.rdclass == dns.rdataclass.IN
        and not dns.rdatatype.is_metatype(question.rdtype)
        and can_resolve(question.name.to_text())
    ):
        upstream_response = await _query_host_resolvers(
            dns.message.make_query(question.name.canonicalize(), question.rdtype)
        )
        rcode = upstream_response.rcode()
        response.set_rcode(rcode if rcode <= _MAX_NON_EDNS_RCODE else dns.rcode.SERVFAIL)
        response.answer = upstream_response.answer
        response.authority = upstream_response.authority
    max_bytes = max(query.payload, _MIN_UDP_PAYLOAD_BYTES) if over_udp else _MAX_TCP_MESSAGE_BYTES
    return response.to_wire(max_size=max_bytes, prefer_truncation=True, want_shuffle=False)


async def resolve_ipv4_addresses(hostname: str) -> list[str]:
    """Return the addresses in the A records of `hostname`, or an empty list if the lookup fails."""
    response = await _query_host_resolvers(dns.message.make_query(hostname, dns.rdatatype.A))
    record_sets = (rrset for rrset in response.answer if rrset.rdtype == dns.rdatatype.A)
    return [record.address for record_set in record_sets for record in record_set]


async def serve_tcp_queries(
    client_socket: trio.socket.SocketType, handle_query: Callable[[bytes], Awaitable[bytes]]
) -> None:
    """Respond to length-prefixed queries with `handle_query` until the client sends EOF."""
    stream = trio.SocketStream(client_socket)
    buffer = b""
    async for data in stream:
        buffer += data
        while len(buffer) >= (message_end := 2 + int.from_bytes(buffer[:2])):
            response = await handle_query(buffer[2:message_end])
            await stream.send_all(len(response).to_bytes(2) + response)
            buffer = buffer[message_end:]
