"""Find small tasks in the repository's merged commits and recorded sessions, each with a record of how it was done."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from capkit.errors import InputError
from capkit.git.queries import CommitChanges, list_commit_changes, list_head_positions
from capkit.git.repository import Repository, find_merge_base, list_default_refs
from capkit.git.tree import FILE, Blob, Tree
from capkit.grading.run import AgentRun
from capkit.instructions.locations import get_file_kind
from capkit.library.layout import CAPABILITIES_DIRECTORY, CONFIG_FILE, LEDGER_DIRECTORY, matches_any_glob
from capkit.redaction import redact, strip_ansi_codes
from capkit.scan.sessions import list_session_files
from capkit.text.sentences import WORD, split_sentences
from capkit.transcripts.corrections import extract_typed_text, is_correction
from capkit.transcripts.events import Event, FileEdit, SessionStart, parse_timestamp
from capkit.transcripts.reader import TranscriptFile, list_root_directories, list_worktree_roots

_MAX_COMMITS = 300
_MAX_FILES = 8
_MAX_FILE_BYTES = 256 * 1024
_MAX_CHANGED_LINES = 150
_MAX_BODY_LENGTH = 400
_MAX_SESSIONS = 200
_MAX_TURNS = 3
_MAX_ACTIONS = 60
_MAX_PROMPT_LENGTH = 1500
_MIN_PROMPT_WORDS = 2
_MIN_QUOTED_LINE_LENGTH = 12

# A commit that changes a lockfile implies this command. The lockfile's lines are not the author's work.
_LOCKFILE_COMMANDS = frozendict(
    {
        "bun.lock": "bun add",
        "package-lock.json": "npm install",
        "pnpm-lock.yaml": "pnpm add",
        "poetry.lock": "poetry add",
        "uv.lock": "uv add",
        "yarn.lock": "yarn add",
    }
)
_SUBJECT_DECORATION = re.compile(
    r"^(?:\[[^]]*\] *|[A-Z]+-\d+:? +|(?:feat|chore|refactor)(?:\([^)]*\))?!?: )+| \(#\d+\)$"
)
_NO_TASK_SUBJECT = re.compile(r"(?i)(?:\w+(?:\([^)]*\))?: )?(?:(?:bump|release|merge|revert|wip|address)\b|\w+! |v?\d)")
# A trailer, a list, a heading or code. These name the edits, or people, instead of the goal.
_NO_PROSE = re.compile(r"(?m)^(?:[\w-]+: |\s*(?:[-*+#>|]|\d+\.|```|<)|\s)")
# The request depends on uncommitted work, an attachment or an earlier conversation, which a trial lacks.
_OUTSIDE_CONTEXT = re.compile(
    r"(?i)^(?:/|continue|resume|go on)|\bi(?:'ve| have| just)* (?:added|changed|made|updated|merged|rebased)\b|https?://"
    r"|~/|#\d|\bprs?\b|\b(?:this|current) (?:branch|diff)\b"
    r"|\b(?:these|my|local|staged|uncommitted) changes\b|\[(?:image|pasted)"
)
_REFERENCE = re.compile(r"#\d|https?://")


@dataclass(frozen=True, slots=True, eq=False)
class RecordedTask:
    # Such as "commit 1a2b3c4d". The tasks of one session share it.
    source: str
    prompt: str
    start_commit: str
    # What the commit's author or the session's agent did.
    run: AgentRun
    # The Unix time of the commit. None for a session.
    commit_time: int | None = None

    @property
    def size(self) -> int:
        """The number of changed lines and commands."""
        changes = self.run.changes
        return len(self.run.shell_events) + sum(len(item.added or ()) + len(item.removed or ()) for item in changes)


class RepositoryHistory:
    """The merged history of `repo`. A task starts only from a commit in it, which every clone has."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        merge_bases = (find_merge_base(repo, "HEAD", ref) for ref in list_default_refs(repo))
        self._head = next(filter(None, merge_bases), None) or repo.find_commit("HEAD")

    def find_start_commit(self, start_time: float | None, recorded_commit: str = "") -> str | None:
        """Return the merged commit nearest to the one that a session started from, or None without any commit.

        That is `recorded_commit` if this clone has it, or else HEAD at `start_time`, or else the latest commit.
        """
        if self._head is None:
            return None
        commit = self._repo.find_commit(recorded_commit) if re.fullmatch(r"[0-9a-f]{7,64}", recorded_commit) else None
        if commit is None and start_time is not None:
            commit = next((commit for time, commit in self._head_positions if time <= start_time), None)
        return (commit and find_merge_base(self._repo, commit, self._head)) or self._head

    @cached_property
    def _head_positions(self) -> list[tuple[int, str]]:
        return list_head_positions(self._repo, self._head) if self._head else []

    @cached_property
    def commit_tasks(self) -> list[RecordedTask]:
        """A task for each recent small commit whose message states a goal, newest first."""
        commits = (
            list(filter(_is_task, list_commit_changes(self._repo, self._head, _MAX_COMMITS))) if self._head else []
        )
        blob_ids = {blob_id for commit in commits for pair in commit.blob_ids.values() for blob_id in pair if blob_id}
        blobs = Tree(self._repo, {blob_id: Blob(FILE, blob_id) for blob_id in blob_ids})
        contents = blobs.read_many(name for name, size in blobs.get_sizes(blob_ids).items() if size <= _MAX_FILE_BYTES)
        texts = {blob_id: data.decode(errors="replace") for blob_id, data in contents.items() if b"\0" not in data}
        tasks = (_convert_commit(commit, {"": "", **texts}) for commit in commits)
        return [task for task in tasks if task and task.size <= _MAX_CHANGED_LINES]

    def iter_session_tasks(self, session_paths: Sequence[Path]) -> Iterator[RecordedTask]:
        """Yield the tasks of the latest sessions at `session_paths`, or else of the repository's."""
        roots = list(map(str, list_worktree_roots(self._repo)))
        paths = sorted(list_session_files(self._repo, session_paths), key=os.path.getmtime, reverse=True)
        for transcript in map(TranscriptFile, paths[:_MAX_SESSIONS]):
            try:
                yield from self._iter_transcript_tasks(transcript, roots)
            except InputError:
                if transcript.path in map(Path.absolute, session_paths):
                    raise

    def _iter_transcript_tasks(self, transcript: TranscriptFile, roots: Sequence[str]) -> Iterator[RecordedTask]:
        """Yield a task for the first turn of the session, one for its first two turns, and so on."""
        session_id, turns = _read_first_turns(transcript)
        start_time = parse_timestamp(turns[0][0].time) if turns else None
        commit = turns and self.find_start_commit(start_time.timestamp() if start_time else None, transcript.commit)
        directories = list_root_directories(roots, [transcript.directory])
        for count in range(1, len(turns) + 1) if commit else ():
            prompt = clean_prompt("\n\nThen: ".join(turn[0].text for turn in turns[:count]), directories)
            actions = [event for turn in turns[:count] for event in turn[1:]]
            if commit and actions and _is_usable_prompt(prompt):
                source = f"session {redact(session_id)[:8]}"
                yield RecordedTask(source, prompt, commit, AgentRun(actions, root_directories=directories))


def clean_prompt(text: str, root_directories: Sequence[str] = ()) -> str:
    """Return `text` redacted, with only visible characters, and with paths relative to `root_directories`."""
    for directory in sorted(root_directories, key=len, reverse=True):
        text = text.replace(f"{directory}/", "")
    return redact("".join(item for item in strip_ansi_codes(text) if item.isprintable() or item == "\n")).strip()


def _is_usable_prompt(prompt: str) -> bool:
    word_count = sum(map(str.isalpha, WORD.findall(prompt.partition("\n")[0])))
    return len(prompt) <= _MAX_PROMPT_LENGTH and word_count >= _MIN_PROMPT_WORDS and is_self_contained(prompt)


def is_self_contained(prompt: str) -> bool:
    """Return False if `prompt` refers to uncommitted work, an attachment or other context that a trial lacks."""
    return not _OUTSIDE_CONTEXT.search(prompt)


def _read_first_turns(transcript: TranscriptFile) -> tuple[str, list[list[Event]]]:
    """Return the session's id and its turns before the first correction. A turn is a prompt, then its actions."""
    session_id, turns = "", list[list[Event]]()
    for item in transcript.iter_items():
        if isinstance(item, SessionStart) and not turns:
            session_id = item.session
        elif not isinstance(item, Event):
            continue
        elif item.kind == "user" and (text := extract_typed_text(item.text)):
            if len(turns) == _MAX_TURNS or (turns and is_correction(text)):
                break
            turns.append([Event("user", item.id, item.location, text, time=item.time)])
        elif item.kind in ("refusal", "interrupt"):
            break
        elif item.kind in ("run", "edit") and turns:
            turns[-1].append(item)
            if sum(map(len, turns)) > _MAX_ACTIONS:
                return session_id, turns[:-1]
    return session_id, turns


def _is_task(commit: CommitChanges) -> bool:
    """A trial replaces the instruction files and has no library, so a commit that changes those is no task."""
    own_paths = (CAPABILITIES_DIRECTORY, LEDGER_DIRECTORY, CONFIG_FILE)
    has_own_file = any(get_file_kind(path) or matches_any_glob(path, own_paths) for path in commit.blob_ids)
    return 0 < len(commit.blob_ids) <= _MAX_FILES and not has_own_file and not _NO_TASK_SUBJECT.match(commit.message)


def _convert_commit(commit: CommitChanges, texts: Mapping[str, str]) -> RecordedTask | None:
    """Return the task of `commit`. `texts` has the content of each blob, except of large and binary ones."""
    commands = {path: _LOCKFILE_COMMANDS.get(posixpath.basename(path), "") for path in commit.blob_ids}
    edits = tuple(
        FileEdit(path, *(texts.get(blob_id or "") for blob_id in pair))
        for path, pair in commit.blob_ids.items()
        if not commands[path]
    )
    installs = (Event("run", "", "", target=command, failed=False) for command in commands.values() if command)
    run = AgentRun([*installs, Event("edit", commit.id, "", edits=edits)])
    added_lines = [line.strip() for change in run.changes for line in change.added or ()]
    prompt = clean_prompt(_describe_goal(commit.message, added_lines))
    if not _is_usable_prompt(prompt) or not added_lines:
        return None
    return RecordedTask(f"commit {commit.id[:8]}", prompt, commit.parent, run, commit.author_time)


def _describe_goal(message: str, added_lines: Sequence[str]) -> str:
    """Return the subject of the commit `message`, and the sentences of its first paragraph that quote no added line."""
    subject, _, body = message.strip().partition("\n")
    subject = _SUBJECT_DECORATION.sub("", subject.strip())
    subject = re.sub(r"^fix(?:\([^)]*\))?!?: (?:fix )?", "Fix: ", subject).rstrip(".")
    paragraph = body.strip("\r\n").replace("\r", "").partition("\n\n")[0]
    is_prose = len(paragraph) <= _MAX_BODY_LENGTH and not _NO_PROSE.search(paragraph)
    sentences = [" ".join(sentence.text.split()) for sentence in split_sentences(paragraph if is_prose else "")]
    quotable_lines = [line for line in added_lines if len(line) >= _MIN_QUOTED_LINE_LENGTH]
    details = [
        sentence
        for sentence in sentences
        if not _REFERENCE.search(sentence) and not any(line in sentence for line in quotable_lines)
    ]
    return " ".join([f"{subject[:1].upper()}{subject[1:]}.", *details])
