"""Loads the operator's TLS certificate for `*.DOMAIN`, or issues one from the node's own CA."""

import logging
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from agentenv.atomic_files import write_atomically
from agentenv.errors import InvalidArgumentError

log = logging.getLogger(__name__)

_PEM = serialization.Encoding.PEM
_CA_VALIDITY_DAYS = 20 * 365
_SERVER_VALIDITY_DAYS = 825  # Apple's clients reject a longer validity period.
_MAX_COMMON_NAME_LENGTH = 64

PrivateKey = ec.EllipticCurvePrivateKey


class ServerCertificate:
    """A certificate that is reloaded when its files change, so that a renewal needs no restart.

    Raises:
        InvalidArgumentError: The files are not a PEM certificate for `*.domain` and its key.
    """

    def __init__(self, domain: str, chain_path: Path, key_path: Path) -> None:
        self._domain = domain
        self._chain_path = chain_path
        self._key_path = key_path
        self._loaded_ctimes_ns = self._read_ctimes_ns()
        self._ssl_context = self._load_ssl_context()

    def _read_ctimes_ns(self) -> list[int]:
        paths = self._chain_path, self._key_path
        return [path.stat().st_ctime_ns if path.exists() else 0 for path in paths]

    def _load_ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self._chain_path, self._key_path, password="")
            extensions = x509.load_pem_x509_certificate(self._chain_path.read_bytes()).extensions
            subject_names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except (OSError, ValueError, x509.ExtensionNotFound) as error:
            raise InvalidArgumentError(
                f"{self._chain_path} and {self._key_path} are not a PEM certificate and its "
                f"unencrypted key: {error}"
            ) from None
        dns_names = map(str.lower, subject_names.get_values_for_type(x509.DNSName))
        if f"*.{self._domain}" not in dns_names:
            raise InvalidArgumentError(
                f"{self._chain_path} is not a certificate for *.{self._domain}"
            )
        return context

    def get_ssl_context(self) -> ssl.SSLContext:
        """Return the context for a new connection. If a reload fails, return the previous one."""
        if (ctimes_ns := self._read_ctimes_ns()) != self._loaded_ctimes_ns:
            self._loaded_ctimes_ns = ctimes_ns
            try:
                self._ssl_context = self._load_ssl_context()
            except InvalidArgumentError as error:
                log.warning("the previous certificate stays in use: %s", error)
        return self._ssl_context


def _create_certificate_builder(
    common_name: str, key: PrivateKey, validity_days: int, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    public_key = key.public_key()
    key_usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    basic_constraints = x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None)
    return (
        x509.CertificateBuilder()
        .subject_name(_make_x509_name(common_name))
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=validity_days - 2))
        .add_extension(basic_constraints, critical=True)
        .add_extension(key_usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )


def _make_x509_name(common_name: str) -> x509.Name:
    truncated_name = common_name[:_MAX_COMMON_NAME_LENGTH]
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, truncated_name)])


def _write_certificate_and_key(path: Path, certificate: x509.Certificate, key: PrivateKey) -> None:
    key_pem = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(path, certificate.public_bytes(_PEM) + key_pem)


def _create_ca_certificate(domain: str, path: Path) -> None:
    """Create a CA with a name constraint to `domain`, which limits the risk of trusting it."""
    key = ec.generate_private_key(ec.SECP256R1())
    random_suffix = f"{x509.random_serial_number():x}"[:8]
    common_name = f"AgentENV {random_suffix} for {domain}"
    name_constraints = x509.NameConstraints(
        permitted_subtrees=[x509.DNSName(domain)],
        excluded_subtrees=[x509.IPAddress(ip_network(cidr)) for cidr in ("0.0.0.0/0", "::/0")],
    )
    certificate = (
        _create_certificate_builder(common_name, key, _CA_VALIDITY_DAYS, is_ca=True)
        .issuer_name(_make_x509_name(common_name))
        .add_extension(name_constraints, critical=True)
        .sign(key, hashes.SHA256())
    )
    _write_certificate_and_key(path, certificate, key)


def _load_ca(path: Path) -> tuple[x509.Certificate, PrivateKey]:
    pem = path.read_bytes()
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        key = serialization.load_pem_private_key(pem, password=None)
        if not isinstance(key, PrivateKey):
            raise ValueError("its private key is not an elliptic curve key")
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(
            f"{path} is corrupt; delete it to generate a new CA: {error}"
        ) from None
    return certificate, key


def issue_certificate(domain: str, directory: Path) -> tuple[ServerCertificate, bytes]:
    """Issue a certificate for `domain`, and return it with the PEM certificate of its CA.

    Both are stored in `directory`. The CA is created only once for each domain.

    Raises:
        InvalidArgumentError: The stored CA is corrupt.
    """
    directory.mkdir(mode=0o700, exist_ok=True)
    ca_path = directory / f"{domain}.authority.pem"
    if not ca_path.exists():
        _create_ca_certificate(domain, ca_path)
    ca_certificate, ca_key = _load_ca(ca_path)
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _create_certificate_builder("AgentENV", key, _SERVER_VALIDITY_DAYS, is_ca=False)
    builder = builder.issuer_name(ca_certificate.subject)
    for extension in (
        x509.SubjectAlternativeName([x509.DNSName(domain), x509.DNSName(f"*.{domain}")]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    server_path = directory / "server.pem"
    _write_certificate_and_key(server_path, builder.sign(ca_key, hashes.SHA256()), key)
    certificate = ServerCertificate(domain, chain_path=server_path, key_path=server_path)
    return certificate, ca_certificate.public_bytes(_PEM)
