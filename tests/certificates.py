"""A certificate authority, and a node's certificate from it, made afresh for a test."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class Authority:
    """`ca`, `cert` and `key` are PEM files in `folder`. The certificate is good for `address`."""

    def __init__(self, folder, address="127.0.0.1"):
        self._name = x509.Name.from_rfc4514_string(f"CN=authority {folder.name}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
        self.ca, self.cert, self.key = (folder / f"{name}.pem" for name in ["ca", "cert", "key"])
        folder.mkdir(exist_ok=True)
        self.ca.write_bytes(self._sign(self._name, self._key, x509.BasicConstraints(True, None)))
        self.cert.write_bytes(self._sign(x509.Name.from_rfc4514_string("CN=node"), key, names))
        self.key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        self.args = ["--tls-cert", self.cert, "--tls-key", self.key, "--tls-ca", self.ca]

    def _sign(self, subject, key, extension):
        now, day = datetime.now(UTC), timedelta(days=1)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), serial, now - day, now + day
        )
        signed = builder.add_extension(extension, critical=True).sign(self._key, hashes.SHA256())
        return signed.public_bytes(Encoding.PEM)
