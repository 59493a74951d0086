"""This module provides mutual TLS for the Dask clusters that clickmill starts.

A Dask scheduler or worker runs any code that it is sent, and every user of a machine can connect to
its loopback address. So each cluster gets a certificate of its own. All of its processes present
that certificate, and trust no other.
"""

import datetime
from dataclasses import dataclass, field
from typing import Any

VALID_DAYS = 366


@dataclass(frozen=True)
class Credentials:
    """A certificate and its private key, as PEM text or as the paths of PEM files."""

    certificate: str
    key: str = field(repr=False)

    @classmethod
    def generate(cls) -> "Credentials":
        """Returns new credentials as PEM text.

        Dask's `Security.temporary` would search for RSA primes at every start, and a node whose
        clock is a second slow would refuse its certificate.
        """
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "clickmill")])
        now = datetime.datetime.now(datetime.UTC)
        certificate = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),  # This allows for slow clocks.
            not_valid_after=now + datetime.timedelta(days=VALID_DAYS),
        ).sign(key, hashes.SHA256())
        key_pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return cls(certificate.public_bytes(serialization.Encoding.PEM).decode(), key_pem.decode())

    def security_options(self) -> dict[str, Any]:
        """Returns the keywords of Dask's `Security`. They include the key."""
        options: dict[str, Any] = {"require_encryption": True, "tls_ca_file": self.certificate}
        for role in "scheduler", "worker", "client":
            options |= {f"tls_{role}_cert": self.certificate, f"tls_{role}_key": self.key}
        return options
