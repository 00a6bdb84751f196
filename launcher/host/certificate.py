"""The port's TLS certificate. Its files are read once, so every front end has the same, whatever becomes of them."""

import logging
import os
import re
import ssl
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, NoReturn

from ipc.errors import Refused
from ipc.libc import memfd_create
from launcher.settings.config import Config, flag

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 1 << 20
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]*-----END CERTIFICATE-----")
_ROUND_TRIPS = 3  # of a handshake, at most


class Certificate:
    def __init__(self, certfile: str, keyfile: str | None) -> None:
        """Raises `Refused`. Without `keyfile`, the key is in `certfile`. It lasts as long as this process."""
        chain = _read("ssl_certfile", certfile)
        key = _read("ssl_keyfile", keyfile) if keyfile else chain
        if not (certificates := _CERTIFICATE.findall(chain)):
            raise Refused(f"--ssl-certfile {certfile} holds no certificate: it must be in PEM format.")
        if len(certificates) < chain.count(b"-----BEGIN CERTIFICATE-----"):
            raise Refused(f"A certificate in {certfile} is cut short or damaged: copy the file again.")
        if b"PRIVATE KEY-----" not in key:
            advice = "it must be in PEM format" if keyfile else "name its file with --ssl-keyfile"
            raise Refused(f"{keyfile or certfile} holds no private key: {advice}.")
        self.descriptor = memfd_create("certificate")  # of the key and the chain. OpenSSL reads only files.
        os.write(self.descriptor, b"\n".join([_CERTIFICATE.sub(b"", key), *certificates, b""]))
        try:
            self._fields = _shake_hands(self._server_context(keyfile or certfile), certificates[0].decode())
        except ssl.SSLCertVerificationError as error:
            raise Refused(f"No client would accept {certfile} ({error.verify_message}): get a new one.") from None
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                advice = "give the key that it was made with, and put it before any other certificate in its file"
                raise Refused(f"The key in {keyfile or certfile} does not belong to {certfile}: {advice}.") from None
            cause = (error.reason or "damaged").lower().replace("_", " ")
            raise Refused(f"The certificate {certfile} or its key cannot be used ({cause}): make them anew.") from None

    def name_for(self, ip: str, *, is_public: bool) -> str:
        """What to call this address in a URL, so that clients accept the certificate."""
        others = self._fields.get("subjectAltName", ())
        if any(kind == "IP Address" and ip_address(value) == ip_address(ip) for kind, value in others):
            return ip
        common = [value for part in self._fields["subject"] for kind, value in part if kind == "commonName"]
        names: list[str] = [value for kind, value in others if kind == "DNS"] or common
        if "localhost" in names and ip_address(ip).is_loopback:
            return "localhost"
        usable = [name for name in names if re.fullmatch(r"[A-Za-z0-9.-]+", name) and name != "localhost"]
        if is_public and usable:
            return usable[0]
        log.warning("The certificate is not made out to %s: clients must reach this host by a name that it has.", ip)
        return ip

    def _server_context(self, keyfile: str) -> ssl.SSLContext:
        def refuse_password() -> NoReturn:  # OpenSSL would ask at the terminal.
            raise Refused(f"The key in {keyfile} is encrypted: write a plain copy with `openssl pkey`, and give that.")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"/proc/self/fd/{self.descriptor}", password=refuse_password)
        return context


def read_certificate(config: Config) -> Certificate | None:
    """Raises `Refused`."""
    if config.ssl_keyfile and not config.ssl_certfile:
        raise Refused("--ssl-keyfile needs its certificate: add --ssl-certfile.")
    return Certificate(config.ssl_certfile, config.ssl_keyfile) if config.ssl_certfile else None


def _read(setting: str, path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        shown = "" if "-----" in path else f" {path}"  # It may be the key itself.
        raise Refused(f"Cannot read {flag(setting)}{shown} ({error.strerror}): give a PEM file's path.") from None


def _shake_hands(server_context: ssl.SSLContext, certificate: str) -> dict[str, Any]:
    """In memory, with a client that trusts this certificate. Returns its fields, as that client sees them."""
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client_context.load_verify_locations(cadata=certificate)
    client_context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(to_client, to_server)
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    for side in (client, server) * _ROUND_TRIPS:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return dict(client.getpeercert() or {})
