"""Ledger entries: their operations, the role that each requires, and their encoding.

An entry is a signed Git commit object in the SHA-256 format, on the empty tree. Its message contains a JSON body,
which schemas/entry.schema.json defines.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Final, NoReturn, cast

from msgspec import Struct

from capkit.documents.schema import matches_schema
from capkit.ledger import sshsig

if TYPE_CHECKING:
    from capkit.ledger.bodies import EntryBody
else:
    # msgspec reads `Entry`'s annotations to decode the cache, and would drop the keys that a TypedDict does not list.
    EntryBody = Mapping[str, Any]

ENTRY_FORMAT = 1

# From least to most trusted.
ROLES = ("receipts", "admit", "admin")

REQUIRED_ROLES: Mapping[str, str] = {
    "receipts": "receipts",
    "summarize": "receipts",
    "inherit": "admit",
    "admit": "admit",
    "amend": "admit",
    "approve": "admit",
    "confirm": "admit",
    "quarantine": "admit",
    "retire": "admit",
    "supersede": "admit",
    "undo": "admit",
    "autonomy": "admin",
    "waive": "admin",
    "init": "admin",
    "configure": "admin",
    "add-key": "admin",
    "remove-key": "admin",
    "rotate-key": "admin",
    "acknowledge": "admin",
    "recover": "admin",
}

# These contain the key that signs them, and need no previously trusted key.
SELF_SIGNED_OPERATIONS: Final = ("init", "recover")
KEY_OPERATIONS = (*SELF_SIGNED_OPERATIONS, "add-key", "remove-key", "rotate-key")

MAX_ENTRY_BYTES = 4 * 1024 * 1024

EMPTY_TREE = "6ef19b41225c5369f1c104d45d8d85efa9b057b53b14b4b9b939dd74decc5321"
# Python's recursion limit depends on its version and the caller's stack depth, but all readers must agree.
_MAX_JSON_DEPTH = 100
_DEPTH_ERROR = f"its JSON nests deeper than {_MAX_JSON_DEPTH} levels"

type SignFunction = Callable[[bytes], bytes]

_ENTRY_PATTERN = re.compile(
    rb"(?P<headers>tree %b\n(?P<parents>(?:parent [0-9a-f]{64}\n)*+)"
    rb"author (?P<identity>[^<>\n\0]*+<(?P<email>[^<>\n\0]*+)> (?P<time>0|[1-9]\d{0,10}) [+-]\d{4})\n"
    rb"committer (?P=identity)\n)"
    rb"gpgsig-sha256 (?P<signature>[^\n]++(?:\n [^\n]++)*+)\n"
    rb"(?P<message>\n(?P<subject>[^\n\0]++)\n\n(?P<body>\{.*\})\n)" % EMPTY_TREE.encode(),
    re.DOTALL,
)


def is_supported_body(body: EntryBody) -> bool:
    """Return False if `body` has a format or an operation from a later release of capkit."""
    return body["format"] <= ENTRY_FORMAT and body["operation"] in REQUIRED_ROLES


def list_implied_roles(role: str) -> list[str]:
    return list(ROLES[: ROLES.index(role) + 1])


# Every command reads every entry, and a Struct is decoded from the cache three times as fast as a dataclass.
class Entry(Struct, frozen=True, eq=False, array_like=True):
    id: str
    parents: tuple[str, ...]
    # The fingerprint of the signing key.
    signer: str
    # A Unix time from the signer's clock. It does not affect trust.
    time: int
    subject: str
    # The JSON below the subject. Only "format" and "operation" are validated unless `is_supported_body` accepts it.
    body: EntryBody
    # Equal to `body["operation"]`. Compare that instead to narrow the type of `body`.
    operation: str
    # The signer's `user.email`, which may differ from the name of the key.
    email: str = ""
    # The size of the entry's file in bytes.
    size: int = 0

    @property
    def path(self) -> str:
        return f"ledger/{self.id}.commit"


def compute_entry_id(data: bytes) -> str:
    return hashlib.sha256(b"commit %d\0%b" % (len(data), data)).hexdigest()


def encode_signed_commit(
    tree: str, parents: Iterable[str], author: str, committer: str, message: str, sign: SignFunction
) -> bytes:
    """Return a commit object as `git commit-tree -S` writes it, in the object format of the id `tree`."""
    lines = [f"tree {tree}", *(f"parent {parent}" for parent in parents), f"author {author}", f"committer {committer}"]
    headers, text = "\n".join(lines).encode(errors="replace"), message.encode(errors="replace")
    signature = sign(b"%b\n\n%b" % (headers, text)).replace(b"\n", b"\n ")
    name = b"gpgsig-sha256" if len(tree) == len(EMPTY_TREE) else b"gpgsig"
    return b"%b\n%b %b\n\n%b" % (headers, name, signature, text)


def encode_entry(parents: Iterable[str], identity: str, subject: str, body: EntryBody, sign: SignFunction) -> bytes:
    """Return a signed entry. `identity` is a name, an e-mail address and a time, as in a commit's author line."""
    message = f"{subject}\n\n{json.dumps(body, indent=1, allow_nan=False)}\n"
    return encode_signed_commit(EMPTY_TREE, sorted(parents), identity, identity, message, sign)


def decode_entry(data: bytes) -> Entry:
    """Decode `data` and verify its signature, or raise `ValueError`. This does not check that the key is trusted."""
    match = _ENTRY_PATTERN.fullmatch(data)
    if match is None:
        raise ValueError("it is not a signed commit on the empty tree")
    key = sshsig.verify_signature(match["signature"].replace(b"\n ", b"\n"), match["headers"] + match["message"])
    parents = match["parents"].decode().split()[1::2]
    if parents != sorted(set(parents)):
        raise ValueError("its parents are repeated or out of order")
    body = _decode_body(match["body"].decode())
    time, subject, email = int(match["time"]), match["subject"].decode(), match["email"].decode(errors="replace")
    operation = body["operation"]
    return Entry(
        compute_entry_id(data), tuple(parents), key.fingerprint, time, subject, body, operation, email, len(data)
    )


def _decode_body(text: str) -> EntryBody:
    try:
        fields: dict[str, object] = _JSON_DECODER.decode(text)
    except RecursionError as error:
        raise ValueError(_DEPTH_ERROR) from error
    if text.count("{") + text.count("[") > _MAX_JSON_DEPTH and _exceeds_max_depth(fields):
        raise ValueError(_DEPTH_ERROR)
    if type(fields.get("format")) is not int or not isinstance(fields.get("operation"), str):
        raise ValueError("it names no format or no operation")
    body = cast(EntryBody, fields)
    if is_supported_body(body):
        if not matches_schema(body, "entry"):
            raise ValueError("its JSON does not follow entry.schema.json")
        if "key" in body:
            sshsig.parse_public_key(body["key"]["public_key"])
    return body


def _exceeds_max_depth(body: dict[str, object]) -> bool:
    level: list[Any] = [body]
    for _ in range(_MAX_JSON_DEPTH):
        children = (
            value for container in level for value in (container.values() if isinstance(container, dict) else container)
        )
        level = [value for value in children if isinstance(value, dict | list)]
    return bool(level)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("its JSON repeats a key")
    return members


def _reject_json_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=_build_json_object, parse_constant=_reject_json_constant)
