"""Mutual TLS between nodes, which derive one certificate from the API key and trust only that."""

import hmac
import ssl
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from agentenv.linux.files import get_descriptor_path
from agentenv.linux.libc import memfd_create

PEER_PREAMBLE = b"\xa5"
"""The first byte of a peer connection. The target node's ID and the TLS handshake follow it."""


def create_tls_contexts(api_key: str) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Return the server context and the client context for peers that share `api_key`."""
    seed = hmac.digest(api_key.encode(), b"peers", "sha256")
    private_key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "AgentENV node")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private_key.public_key(),
        serial_number=1,
        not_valid_before=datetime(1970, 1, 2, tzinfo=UTC),
        not_valid_after=datetime(9999, 1, 1, tzinfo=UTC),
    )
    certificate_pem = builder.sign(private_key, None).public_bytes(serialization.Encoding.PEM)
    private_key_pem = private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Without session tickets, an idle connection is readable only if it has been closed.
    server_context.num_tickets = 0
    with open(memfd_create("key"), "wb", buffering=0) as pem_file:
        pem_file.write(certificate_pem + private_key_pem)
        for context in server_context, client_context:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.load_verify_locations(cadata=certificate_pem.decode())
            context.load_cert_chain(get_descriptor_path(pem_file.fileno()))
    return server_context, client_context
