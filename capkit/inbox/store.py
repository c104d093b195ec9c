"""The inbox's local records. Each is a separate file, so a corrupt record does not affect the others."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import msgspec
from filelock import FileLock

from capkit.errors import Finding
from capkit.git.repository import Repository
from capkit.library.capability import RECEIPT_KINDS, Receipt
from capkit.state.queries import redact_receipt
from capkit.storage import write_atomically
from capkit.transcripts.events import Event

INBOX_FORMAT = 1

Timestamp = Annotated[datetime, msgspec.Meta(tz=True)]
DraftCategory = Literal["rule", "one-off", "noise"]
ReceiptKind = Annotated[str, msgspec.Meta(pattern=rf"\A({'|'.join(RECEIPT_KINDS)})\Z")]


class _Header(msgspec.Struct):
    format: int = INBOX_FORMAT


class InboxRecord(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    directory: ClassVar[str]

    format: int = INBOX_FORMAT
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]+\Z")]


class Filing(InboxRecord, frozen=True, kw_only=True):
    """A receipt that a person filed or accepted."""

    directory = "receipts"

    kind: ReceiptKind
    source: str
    note: str
    pattern: str
    # When it happened, and when it was filed here.
    seen: Timestamp
    filed: Timestamp
    expired: Timestamp | None = None
    # Its pattern names before each match, oldest first, and the names from matches that were undone.
    earlier: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()

    @property
    def receipt(self) -> Receipt:
        # An earlier release may have stored it with fewer redaction rules.
        return redact_receipt(Receipt(self.kind, self.source, self.note, self.pattern))


class ReceiptDraft(InboxRecord, frozen=True, kw_only=True):
    """A mined incident. The record is kept after triage, so that mining does not queue it again."""

    directory = "drafts"

    kind: ReceiptKind
    source: str
    note: str
    excerpt: str
    seen: Timestamp
    filed: Timestamp
    state: Literal["waiting", "accepted", "dropped", "expired"] = "waiting"
    reason: str = ""
    # The pattern that accepting it files it under, if its source already identifies one.
    pattern: str = ""


class Drop(InboxRecord, frozen=True, kw_only=True):
    """A decision that a pattern needs no capability."""

    directory = "drops"

    pattern: str
    reason: str
    time: Timestamp


class Episode(InboxRecord, frozen=True, kw_only=True):
    """The redacted events around the draft with the same id. They are copied because agents delete old transcripts."""

    directory = "episodes"

    events: tuple[Event, ...]
    # When the session started, and the commit that it recorded at its start, if it did.
    started: Timestamp | None = None
    commit: str = ""


class DraftClassification(InboxRecord, frozen=True, kw_only=True):
    """An agent's labels for the draft with the same id. They affect only how drafts are listed."""

    directory = "classifications"

    category: DraftCategory
    # A valid pattern name, or an empty string for no group.
    group: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9-]*\Z")]


class CommandDiscovery(InboxRecord, frozen=True, kw_only=True):
    """The first session that searched for a command. The same search in another session is a rediscovery."""

    directory = "discoveries"

    session: str
    event: str


def get_current_time() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True, slots=True)
class InboxStore:
    repo: Repository
    # A finding for each unreadable file that was skipped, by path.
    damaged: dict[Path, Finding] = field(default_factory=dict)

    @property
    def directory(self) -> Path:
        return self.repo.state_directory / "inbox"

    def acquire_lock(self) -> FileLock:
        """Return the inbox lock. Hold it from reading records until the dependent writes are done."""
        self.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory / "lock")

    def list_records[Stored: InboxRecord](self, record_type: type[Stored]) -> list[Stored]:
        record_directory = self.directory / record_type.directory
        if record_directory.is_file():
            problem = "this path is a file, but a directory of records is expected, so none are read"
            self.damaged[record_directory] = Finding(
                str(record_directory), 1, "damaged-record", problem, "move the file away", "note"
            )
        records = (self.find_record(record_type, path.stem) for path in sorted(record_directory.glob("*.json")))
        return [record for record in records if record is not None]

    def find_record[Stored: InboxRecord](self, record_type: type[Stored], record_id: str) -> Stored | None:
        path = self._get_record_path(record_type, record_id)
        try:
            data = path.read_bytes()
            if msgspec.json.decode(data, type=_Header).format <= INBOX_FORMAT:
                return msgspec.json.decode(data, type=record_type)
            problem, fix = "a newer capkit wrote this record, so it is skipped", "upgrade capkit"
        except FileNotFoundError:
            return None
        except (ValueError, msgspec.DecodeError, RecursionError, OSError) as error:
            problem, fix = f"this record is damaged, so it is skipped: {error}", "repair or delete the file"
        self.damaged[path] = Finding(str(path), 1, "damaged-record", problem, fix, "note")
        return None

    def write_record(self, record: InboxRecord) -> None:
        write_atomically(self._get_record_path(type(record), record.id), msgspec.json.encode(record) + b"\n")

    def delete_record(self, record_type: type[InboxRecord], record_id: str) -> None:
        self._get_record_path(record_type, record_id).unlink(missing_ok=True)

    def _get_record_path(self, record_type: type[InboxRecord], record_id: str) -> Path:
        return self.directory / record_type.directory / f"{record_id}.json"


def list_local_receipts(repo: Repository) -> list[Receipt]:
    """Return the unexpired receipts filed in `repo`, oldest first. Drafts are excluded."""
    filings = sorted(InboxStore(repo).list_records(Filing), key=lambda filing: filing.filed)
    return [filing.receipt for filing in filings if not filing.expired]
