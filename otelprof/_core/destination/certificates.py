"""The PEM files that the standard variables name. Ignoring a bad one never turns TLS off."""

import os
import re

from otelprof._core.variables import OTLP_PREFIX, Choice

_MAX_BYTES = 1 << 22


def authority_path(authority: Choice | None) -> str | None:
    return _pem_path(authority, "CERTIFICATE", "the system's authorities are trusted instead")


def client_paths(certificate: Choice | None, key: Choice | None) -> tuple[str | None, str | None]:
    """The client's certificate and key, or neither."""
    if key and not certificate:
        key.reject(f"{OTLP_PREFIX}CLIENT_CERTIFICATE must be set too", secret=True)
    result = "no client certificate is sent"
    certificate_path = _pem_path(certificate, "CERTIFICATE", result)
    if certificate_path is None:
        return None, None
    # One file may hold both.
    advice = f"{result} until {OTLP_PREFIX}CLIENT_KEY names the key's file"
    key_path = _pem_path(key or certificate, "PRIVATE KEY", advice)
    return (certificate_path, key_path) if key_path else (None, None)


def _pem_path(choice: Choice | None, label: str, result: str) -> str | None:
    if choice is None:
        return None
    if problem := _fault(choice.value, label):
        # People paste the key itself where its path belongs.
        choice.reject(f"{problem}; {result}", secret=True)
        return None
    return os.path.abspath(choice.value)


def _fault(path: str, label: str) -> str | None:
    if "-----BEGIN" in path:
        return "it must be the path of a PEM file, not its content"
    if not os.path.isfile(path):
        return "it names no file"
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES)
    except OSError as error:
        return f"cannot read it: {error.strerror}"
    if f"{label}-----".encode() not in content:
        return f"it holds no PEM {label.lower()}"
    if label == "PRIVATE KEY" and re.search(rb"BEGIN ENCRYPTED|,ENCRYPTED", content):
        return "the key has a password"
    return None
