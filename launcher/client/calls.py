"""Calls a running cluster, for the command line and for `Cluster`."""

import http.client
import json
import os
import ssl
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from launcher.client.owner import token_for


class ClusterError(RuntimeError):
    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


class StartFailed(ClusterError):
    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def call(url: str, path: str, body: dict[str, Any] | None, *, key: str | None, timeout_s: float) -> dict[str, Any]:
    """GET, or POST if there is a body. It goes straight to the cluster, whatever proxy the environment names."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with closing(kind(parts.hostname or "", parts.port, timeout=timeout_s)) as connection:
            connection.connect()
            token = token_for(connection.sock)
            bearer = {"Authorization": f"Bearer {token or key}"} if token or key else {}
            headers: dict[str, str | bytes] = {"Content-Type": "application/json", **bearer}
            if token and key:  # A joined host's token gives no control, so the key is sent too.
                headers["X-Api-Key"] = os.fsencode(key)
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, parts.path.rstrip("/").removesuffix("/v1") + path, data, headers)
            response = connection.getresponse()
            reply = dict(json.load(response))
            if response.status != 200:
                raise ClusterError(reply["error"]["message"], response.status)
            return reply
    except json.JSONDecodeError:
        raise ClusterError(f"No Paddock cluster answers at {url} (something else does): check the URL.") from None
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
        raise ClusterError(f"No Paddock cluster answers at {url} ({error}): {advice_on(url, error)}.") from None


def advice_on(url: str, error: object) -> str:
    """What to do about a connection that has failed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if "mismatch" in error.verify_message:
            return "put a name that its certificate has in the URL"
        return "to trust its certificate, set SSL_CERT_FILE to that file, or to its authority's"
    if isinstance(error, ssl.SSLError):
        return "check the URL, which begins with http:// unless the server has TLS"
    if isinstance(error, ConnectionResetError) and not url.lower().startswith("https://"):
        return "check the URL, which begins with https:// if the server has TLS"
    return "check the URL"
