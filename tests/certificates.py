"""Certificates for tests, made by the `openssl` command."""

import shutil
import subprocess

import pytest


def openssl(*words):
    if not shutil.which("openssl"):
        pytest.skip("needs: apt-get install openssl")
    subprocess.run(["openssl", *map(str, words)], check=True, capture_output=True)


def make_certificate(stem, names="IP:127.0.0.1", *, subject="test", signer=None):
    """Returns the certificate's file and the key's. It signs itself, unless `signer` is another such pair."""
    certfile, keyfile = stem.with_suffix(".crt"), stem.with_suffix(".key")
    words = ["-subj", f"/CN={subject}", *(["-addext", f"subjectAltName={names}"] if names else [])]
    words += ["-CA", signer[0], "-CAkey", signer[1]] if signer else []
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", keyfile]
    openssl("req", "-x509", *new_key, "-out", certfile, *words)
    return certfile, keyfile
