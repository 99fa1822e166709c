"""Request headers from a list or a file.

Errors name a header by its position, because a mistyped name can hold the secret.
"""

import os
import re
import stat
from urllib.parse import unquote

_MAX_FILE_BYTES = 64 << 10
_GRPC_NAME = re.compile(r"[0-9a-z_.-]+")
_HTTP_NAME = re.compile(r"[0-9a-z_.!#$%&'*+^`|~-]+")
_HTTP_LINE = re.compile(r"([^=:]+):(.*)")


def parse_header_list(text: str, *, grpc: bool) -> tuple[dict[str, str], dict[int, str]]:
    """The sound headers of a percent-encoded `k=v,k2=v2`, and the others' faults by position."""
    headers, problems = {}, {}
    for number, entry in enumerate(text.split(","), 1):
        name, equals, value = (unquote(part.strip()) for part in entry.partition("="))
        if not entry.strip():
            continue
        if problem := _fault(name, value, grpc) if equals else "is not name=value":
            problems[number] = problem
        else:
            headers[name.lower()] = value.strip()
    return headers, problems


def read_headers_file(path: str, *, grpc: bool = False) -> dict[str, str]:
    """Each line is `Name: value`, a list as in the variables, or a comment. Raises ValueError."""
    headers: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, _read_text(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if match := _HTTP_LINE.fullmatch(line):
            name, value = match[1].strip(), match[2].strip()
            found, problem = {name.lower(): value}, _fault(name, value, grpc)
        else:
            found, problems = parse_header_list(line, grpc=grpc)
            problem = next(iter(problems.values()), None)
        # A bare token that ends in base64's padding would pass for a header's name.
        if problem or not all(value.strip("=") for value in found.values()):
            raise ValueError(
                f"line {number} {problem or 'has no value'}; "
                "expected lines such as authorization=Bearer TOKEN"
            )
        headers |= found
    if not headers:
        raise ValueError("it holds no header")
    return headers


def _read_text(path: str) -> str:
    try:
        # Opening a pipe can wait for ever, and it cannot be read again.
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise ValueError(f"expected a file of at most {_MAX_FILE_BYTES >> 10} KiB")
        with open(path, encoding="utf-8-sig") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None


def _fault(name: str, value: str, grpc: bool) -> str | None:
    if not (_GRPC_NAME if grpc else _HTTP_NAME).fullmatch(name.lower()):
        return "has a name that is not valid (write name=value)"
    if not value.isprintable():
        return "has a line break or another control character in its value"
    if grpc and not value.isascii():
        return "has a value that is not ASCII, which gRPC cannot send"
    return None
