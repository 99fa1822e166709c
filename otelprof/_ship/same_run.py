"""Decides whether another spool in the folder is this run's own, and may go where its spans go."""

import base64
import contextlib
import re
from hashlib import blake2b
from pathlib import Path

from msgspec import Struct

from otelprof._core.destination import Destination
from otelprof._core.errors import InputError
from otelprof._core.headers import read_headers_file
from otelprof._core.identity import Identity
from otelprof._spool import folder
from otelprof._spool.documents import (
    Manifest,
    read_document,
    read_manifest,
    read_status,
    write_document,
)
from otelprof._spool.reader import parse
from otelprof._spool.records import Identified

# Launchers' placeholders, which any number of runs share.
_NOT_RUN_IDS = ("none", "default")
# The names of the headers and resource attributes that say whose data it is.
_NAMES_OWNER = re.compile(r"tenant|org|project|account|dataset|workspace|namespace|environment")


class Recipient(Struct, kw_only=True):
    """Where a job's own shipper was sending. Part of the spool's format."""

    exporter: str
    endpoint: str
    has_credentials: bool
    # A salted hash of the user's name and of the headers that name a tenant.
    tenant: bytes


class RunMatcher:
    def __init__(self, spool: Path, destination: Destination) -> None:
        self._spool, self._destination = spool, destination
        self._manifest, self._user = read_manifest(spool), spool.stat().st_uid
        # None for a spool that is not ours whatever its run id.
        self._run_ids: dict[Path, str | None] = {}
        with contextlib.suppress(OSError):
            write_document(spool / folder.RECIPIENT, _recipient(destination, self._manifest.nonce))

    def matches(self, identity: Identity, other: Path) -> bool:
        """`other` must be a spool whose job has ended, so that its identity is final."""
        discards = self._destination.exporter == "none"
        if discards or _is_made_up(identity) or identity.run_id.lower() in _NOT_RUN_IDS:
            return False
        if other not in self._run_ids:
            try:
                manifest = read_manifest(other)
                ours = self._has_same_owner(other, manifest)
                self._run_ids[other] = _last_identity(other, manifest).run_id if ours else None
            except (InputError, OSError):
                return False
        return self._run_ids[other] == identity.run_id

    def _has_same_owner(self, other: Path, manifest: Manifest) -> bool:
        """Two users can give their runs one name."""
        if other.stat().st_uid != self._user or _owner(manifest) != _owner(self._manifest):
            return False
        theirs = read_document(other / folder.RECIPIENT, Recipient)
        if theirs is None:
            return True
        ours = _recipient(self._destination, manifest.nonce)
        # Tokens are rotated and mistyped endpoints are mended, so neither has to stay as it was.
        # An endpoint that takes credentials is somebody's own, though.
        anonymous = not (ours.has_credentials or theirs.has_credentials)
        same_place = anonymous or ours.endpoint == theirs.endpoint
        return same_place and (ours.exporter, ours.tenant) == (theirs.exporter, theirs.tenant)


def _recipient(destination: Destination, salt: bytes) -> Recipient:
    headers = dict(destination.headers)
    if destination.headers_file:
        with contextlib.suppress(ValueError):
            headers |= read_headers_file(destination.headers_file, grpc=False)
    tenant = sorted(pair for pair in headers.items() if _NAMES_OWNER.search(pair[0]))
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    user = b""
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            user = base64.b64decode(encoded).partition(b":")[0]
    credentials = headers, destination.headers_file, destination.query, destination.client_key
    return Recipient(
        exporter=destination.exporter,
        endpoint=destination.endpoint,
        has_credentials=any(credentials),
        tenant=blake2b(ascii((salt, tenant, user)).encode(), digest_size=8).digest(),
    )


def _owner(manifest: Manifest) -> dict[str, str | int]:
    pairs = manifest.resource.items()
    return {key: value for key, value in pairs if key == "service.name" or _NAMES_OWNER.search(key)}


def _is_made_up(identity: Identity) -> bool:
    """This launch drew its run id at random, so the run has had no earlier attempt."""
    return identity.run_id == identity.launch


def _last_identity(spool: Path, manifest: Manifest) -> Identity:
    """Ranks can agree on an id after the manifest is written, and no shipper need have seen it."""
    identity = read_status(spool).identity or manifest.identity
    # Each segment starts with the identity at that time.
    for number in folder.numbers_in(folder.file_sizes(spool), folder.SEGMENT_PREFIX)[-1:]:
        records, _ = parse(folder.read_file(spool / folder.segment_name(number)), 0)
        for note, _, _ in records:
            if isinstance(note, Identified):
                identity = note.identity
    return identity
