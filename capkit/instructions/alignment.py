"""Align one instruction file with the capabilities that it should hold: which text is current, outdated or edited."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from capkit.documents.encoding import BOM, decode_lossless, normalize_newlines
from capkit.errors import RefusedError
from capkit.git.repository import iter_commits
from capkit.git.tree import Tree, read_commit_tree
from capkit.instructions.document import (
    Document,
    Match,
    insert_fragments,
    locate_edited_texts,
    locate_versions,
    rewrite_spans,
)
from capkit.instructions.front_matter import split_front_matter
from capkit.instructions.history import OutputHistory, get_output_history
from capkit.instructions.locations import get_file_kind
from capkit.instructions.markers import find_conflicts, list_inert_markers, remove_markers, split_lines
from capkit.instructions.render import FileExport, Fragment
from capkit.instructions.targets import BRIDGE_TEXT
from capkit.library.config import list_unmanaged_sections
lazy from capkit.text.canonical import canonicalize_file, canonicalize_markdown
lazy from capkit.text.edits import EditKind, classify_markdown_edit, has_new_words
lazy from capkit.text.sentences import find_section_lines

_MAX_EARLIER_VERSIONS = 10
_LAYOUT = re.compile(r"(?m)^[ \t>]*(?:[-*+]|\d{1,9}[.)])\s|\s")


class Status(Enum):
    CURRENT = auto()
    # The capability changed only in formatting since this text was built.
    REFORMATTED = auto()
    # An earlier version, or the text of a capability that is not to be built.
    OUTDATED = auto()
    EDITED = auto()


def is_same_text(expected: str, actual: str) -> bool:
    """Return whether two Markdown texts differ in formatting alone."""
    if expected == actual or (actual.count("\n") == 1 and actual[:2] in ("- ", "* ", "+ ") and actual[2:] == expected):
        return True
    if has_new_words(expected, actual) or has_new_words(actual, expected):
        return False
    return canonicalize_markdown(expected) == canonicalize_markdown(actual)


def is_corrected_text(expected: str, actual: str) -> bool:
    """Return whether `actual` is `expected` with at most corrections that need no evidence."""
    if expected != actual and has_new_words(expected, actual):
        return False
    return is_same_text(expected, actual) or classify_markdown_edit(expected, actual).kind == EditKind.CORRECTION


def is_same_file(path: str, expected: bytes, actual: bytes) -> bool:
    """Return whether two versions of the file `path` differ in formatting alone."""
    if expected.replace(b"\r\n", b"\n") == actual.replace(b"\r\n", b"\n"):
        return True
    if not path.endswith(".md"):
        return canonicalize_file(path, expected) == canonicalize_file(path, actual)
    old, new = (split_front_matter(normalize_newlines(decode_lossless(data))) for data in (expected, actual))
    return is_same_front_matter(old[0], new[0]) and is_same_text(old[1], new[1])


def is_same_front_matter(expected: str, actual: str) -> bool:
    if expected == actual or not (expected and actual):
        return expected == actual
    return canonicalize_markdown(expected) == canonicalize_markdown(actual)


def list_unmanaged_lines(path: str, lines: Sequence[str], unmanaged: Iterable[str]) -> set[int]:
    """Return the indexes of the `lines` of the file `path` that are in a section which `unmanaged` names."""
    titles = list_unmanaged_sections(path, unmanaged)
    markdown = "\n".join(line.rstrip("\r\n") for line in lines) if titles else ""
    return {number - 1 for number in find_section_lines(markdown, titles)} if titles else set()


def _list_versions(history: OutputHistory, path: str, export: FileExport) -> dict[str, list[Fragment]]:
    """Return, by ID, the texts that the file `path` may have, with the one in `export` first."""
    known = history.fragments.get(path, {})
    return {**known} | {
        name: [fragment, *(version for version in known.get(name, ()) if version != fragment)]
        for name, fragment in export.fragments.items()
    }


def _parse_document(path: str, source: str, versions: Mapping[str, list[Fragment]]) -> Document:
    has_front_matter = any(version.front_matter for fragments in versions.values() for version in fragments)
    return Document(source, has_front_matter=has_front_matter or get_file_kind(path) not in (None, "memory"))


class AlignedFile:
    """The file `path` with the content `source`, compared with the fragments in `export`."""

    def __init__(self, history: OutputHistory, path: str, source: str, export: FileExport) -> None:
        self.path, self.expected, self.source = path, export.fragments, source
        self._history, self._front_matter = history, export.front_matter
        self._versions = _list_versions(history, path, export)
        self.document = _parse_document(path, source, self._versions)
        matches = locate_versions(self.document, self._versions) if source and self._versions else {}
        self.claimed = {index for match in matches.values() for index in match.span}
        duplicates = {name: match.span for name, match in matches.items() if self._is_duplicate(name, match.span)}
        if duplicates:
            others = {name: versions for name, versions in self._versions.items() if name not in duplicates}
            matches = locate_versions(self.document, others)
            self.claimed = {index for match in matches.values() for index in match.span}.union(*duplicates.values())
        matches |= self._locate_edited(matches.keys())
        self.claimed.update(index for match in matches.values() for index in match.span)
        statuses = {name: self._classify_match(name, match) for name, match in matches.items()}
        # Text that only resembles a capability which was never in this file is hand-written.
        self.statuses = {
            name: status
            for name, status in statuses.items()
            if status is not Status.EDITED or history.was_built_into(path, name) or self._has_known_front_matter
        }
        self.spans = {name: matches[name].span for name in self.statuses}
        self.claimed = {index for span in self.spans.values() for index in span}
        self.missing = [fragment for name, fragment in self.expected.items() if name not in self.spans]

    def _is_duplicate(self, name: str, span: range) -> bool:
        """Return whether `span` only repeats the text of `name`, which was itself deleted or edited since HEAD."""
        export, text = self._history.export, self.document.get_text(span)
        current = export.files[self.path].fragments.get(name) if export and self.path in export.files else None
        if current and self.is_under_heading(current, span) and is_same_text(current.text, text):
            return False
        document, matches = self._committed
        earlier = document.find_occurrences(text) if name in matches else []
        return len(self.document.find_occurrences(text)) < len(earlier) and any(
            document.get_text(other) == text and other != matches[name].span for other in earlier
        )

    def _locate_edited(self, located_ids: Collection[str]) -> dict[str, Match]:
        document = self.document
        unlocated = {name: versions for name, versions in self._versions.items() if name not in located_ids}
        if not unlocated or not document.lines:
            return {}
        if len(self._versions) == 1 and self._is_whole_file(name := min(unlocated)):
            body = [index for index in range(len(document.lines)) if not document.is_blank(index)]
            return {name: Match(range(body[0], body[-1] + 1), None)} if body else {}
        texts = {
            name: self._get_committed_text(name) or versions[0].text
            for name, versions in unlocated.items()
            if self._history.was_built_into(self.path, name) or (name in self.expected and versions[0].position)
        }
        spans = locate_edited_texts(document, texts, self.claimed, self._can_be_edit)
        return {name: Match(span, None) for name, span in spans.items()}

    def _is_whole_file(self, name: str) -> bool:
        version = self._versions[name][0]
        is_own_file = get_file_kind(self.path) == "skill" or version.is_generated_file
        return is_own_file and (self._history.was_built_into(self.path, name) or self._has_known_front_matter)

    @cached_property
    def _committed(self) -> tuple[Document, dict[str, Match]]:
        """The file in HEAD and the capabilities in it. It is empty if this file is the same."""
        head, tree = self._history.head, self._history.snapshot.tree
        differs = self.path in head.files and head.files[self.path] != tree.files.get(self.path)
        return self._parse_version(head.read(self.path) if differs else b"")

    def _parse_version(self, data: bytes) -> tuple[Document, dict[str, Match]]:
        document = _parse_document(self.path, remove_markers(decode_lossless(data)), self._versions)
        return document, locate_versions(document, self._versions) if data else {}

    @cached_property
    def _earlier_versions(self) -> list[tuple[Document, dict[str, Match]]]:
        """The last committed versions of the file, newest first, and the capabilities in each."""
        repo = self._history.head.repo
        commits = iter_commits(repo, "HEAD", self.path) if self.path in self._history.head.files else ()
        trees = (read_commit_tree(repo, commit.id, self.path) for commit in islice(commits, _MAX_EARLIER_VERSIONS))
        return [self._parse_version(tree.read(self.path)) for tree in trees if self.path in tree.files]

    def _get_committed_text(self, name: str) -> str:
        document, matches = self._committed
        return document.get_text(matches[name].span) if name in matches else ""

    def _can_be_edit(self, name: str, span: range) -> bool:
        """Return False if the text at `span` was committed beside that of `name`, and so is no edit of it."""
        versions = [self._committed] if name in self._committed[1] else self._earlier_versions
        document, matches = next((version for version in versions if name in version[1]), self._committed)
        others = document.find_occurrences(self.document.get_text(span)) if name in matches else []
        return not others or any(other.start in matches[name].span for other in others)

    def _classify_match(self, name: str, match: Match) -> Status:
        text, expected = self.document.get_text(match.span), self.expected.get(name)
        earlier = [version for version in self._versions[name] if version is not expected]
        if expected is None:
            is_known = any(is_corrected_text(version.text, text) for version in earlier)
            return Status.OUTDATED if is_known else Status.EDITED
        is_placed = self.is_under_heading(expected, match.span)
        if is_placed and text == expected.text:
            return Status.CURRENT
        if is_placed and is_same_text(expected.text, text):
            is_outdated = any(version.text == text for version in earlier)
            is_restyled = is_outdated and _LAYOUT.sub("", text) != _LAYOUT.sub("", expected.text)
            return Status.REFORMATTED if is_restyled else Status.CURRENT
        earlier = [version for version in earlier if self.is_under_heading(version, match.span)]
        if any(is_same_text(version.text, text) for version in earlier):
            return Status.OUTDATED
        recorded_text = self._history.get_recorded_text(name)
        is_in_library = expected in self._history.fragments.get(self.path, {}).get(name, [])[:1]
        # Both are compared with the recorded version, so that corrections cannot add up to a new meaning.
        is_comparable = is_placed and is_in_library and recorded_text is not None
        if is_comparable and all(is_corrected_text(recorded_text or "", item) for item in (text, expected.text)):
            return Status.CURRENT
        # A correction that was made only in the file is superseded by a later version, once it is safe in Git.
        is_committed = not self._committed[0].lines or self._committed[0].find_occurrences(text)
        if is_committed and any(version.position and is_corrected_text(version.text, text) for version in earlier):
            return Status.OUTDATED
        return Status.EDITED

    def is_under_heading(self, fragment: Fragment, span: range) -> bool:
        """Return whether `span` is under the heading or lead-in that gives `fragment` its meaning, if it has one."""
        if not (expected := fragment.parent_heading):
            return True
        heading = self.document.find_parent_heading(expected, span, self.claimed)
        return heading is not None and is_corrected_text(expected.lstrip("\n"), self.document.get_text(heading))

    @cached_property
    def _has_known_front_matter(self) -> bool:
        known = {version.front_matter for versions in self._versions.values() for version in versions} - {""}
        return any(is_same_front_matter(front_matter, self.document.front_matter) for front_matter in known)

    @cached_property
    def _has_other_front_matter(self) -> bool:
        return bool(self._front_matter) and not is_same_front_matter(self._front_matter, self.document.front_matter)

    @property
    def has_generated_front_matter(self) -> bool:
        """Whether a capability supplies the front matter, so that the build verifies it."""
        return bool(self._front_matter) or (bool(self.spans) and self._has_known_front_matter)

    @property
    def is_front_matter_edited(self) -> bool:
        """Whether the file holds a capability, under front matter that no version of it has."""
        versions = [version for name in self.spans for version in self._versions[name]]
        # A version may have had none.
        is_known = self._has_known_front_matter or any(
            item.front_matter == self.document.front_matter for item in versions
        )
        return self._has_other_front_matter and bool(versions) and not is_known

    @property
    def is_foreign(self) -> bool:
        """Whether the file is hand-written, and has the name of one that belongs to a capability."""
        is_unknown = self._has_other_front_matter and not self._has_known_front_matter
        return is_unknown and not self.spans and bool(self.source.strip())

    def find_edited_line(self, name: str) -> int:
        """Return the number of the first line of the text of `name` that no version of it has."""
        known = {line for version in self._versions[name] for line in version.text.split("\n")}
        span = self.spans[name]
        return next((index for index in span if self.document.lines[index].rstrip("\r\n") not in known), span.start) + 1

    def find_deleted_lines(self) -> dict[str, int]:
        """Return the line that each missing capability has in HEAD, if it was deleted since, other than by a merge."""
        if not self.missing or not self.document.lines or self._history.incoming_heads:
            return {}
        names = [item.id for item in self.missing if self._history.was_built_into(self.path, item.id)]
        matches = self._committed[1] if names else {}
        return {name: min(matches[name].span.start + 1, len(self.document.lines)) for name in names if name in matches}

    @property
    def changed_lines(self) -> dict[str, int]:
        """The line number of each capability whose instructions `render` changes."""
        changed = (Status.OUTDATED, Status.EDITED)
        lines = {name: self.spans[name].start + 1 for name, status in self.statuses.items() if status in changed}
        lines |= dict.fromkeys(self.expected if self._has_other_front_matter else (item.id for item in self.missing), 1)
        return lines

    def render(self) -> str:
        """Return the file with exactly the expected fragments. Text that is current, or hand-written, is unchanged."""
        if not self.source and len(self.missing) == 1 and self.missing[0].is_generated_file:
            return self._front_matter + self.missing[0].gap + self.missing[0].text
        stale = {name for name, status in self.statuses.items() if status is not Status.CURRENT}
        if not stale and not self.missing and not self._has_other_front_matter:
            return self.source
        replaced = {
            name
            for name in stale & self.expected.keys()
            if self.spans[name] and self.is_under_heading(self.expected[name], self.spans[name])
        }
        lines = rewrite_spans(
            self.document,
            {self.spans[name]: self.expected[name].text for name in replaced},
            {self.spans[name]: self._list_headings(name) for name in stale - replaced},
        )
        body = lines[self.document.body_start :]
        if self._has_other_front_matter:
            lines = [*self.document.convert_to_lines(self._front_matter), *body]
        elif not self.expected and self._has_known_front_matter and not "".join(body).strip():
            lines = []
        absent = [*self.missing, *(self.expected[name] for name in (stale - replaced) & self.expected.keys())]
        if not absent:
            return self.document.render(lines)
        document = Document(
            "".join(lines), has_front_matter=self.document.has_front_matter, newline=self.document.newline
        )
        present = {name: self._versions[name] for name in self.expected.keys() - {item.id for item in absent}}
        located = {match.span: self.expected[name] for name, match in locate_versions(document, present).items()}
        avoided = list_unmanaged_lines(self.path, document.lines, self._history.unmanaged)
        return self.document.render(
            insert_fragments(document, located, [item for item in absent if item.text], avoided)
        )

    def _list_headings(self, name: str) -> set[str]:
        return {text for version in self._versions[name] for text in version.headings.values()}

    def list_heading_lines(self) -> Iterator[int]:
        """Yield the indexes of the lines that are, exactly, a heading of one of the expected capabilities."""
        # Most headings occur once, and are then the same for every capability under them.
        starts = {
            (text, name if len(self.document.find_occurrences(text)) > 1 else ""): self.spans[name].start
            for name in self.spans.keys() & self.expected.keys()
            for text in self.expected[name].headings.values()
        }
        for (text, _), start in starts.items():
            span = self.document.find_heading(text, start)
            if span and self.document.get_text(span) == text.lstrip("\n"):
                yield from span


def align_file(tree: Tree, path: str) -> AlignedFile:
    """Align the file `path` of `tree` with the library of `tree`. Line indexes are those of the file."""
    history = get_output_history(tree)
    export = history.export.files.get(path, FileExport()) if history.export else FileExport()
    source = decode_lossless(tree.read(path)) if path in tree.files else ""
    if "<!-- capkit" in source:
        lines = split_lines(source.removeprefix(BOM))
        for index in list(list_inert_markers(lines, history.fragments.get(path, {}))):
            lines[index] = "\n"
        source = "".join(lines)
    return AlignedFile(history, path, source, export)


def has_handwritten_text(tree: Tree, path: str, source: str) -> bool:
    """Return whether `source`, as the file `path`, has text that no build of `tree` wrote."""
    file = AlignedFile(get_output_history(tree), path, remove_markers(source), FileExport())
    lines = (line.strip() for index, line in enumerate(file.document.lines) if index not in file.claimed)
    return any(line not in ("", BRIDGE_TEXT.strip()) for line in lines)


def resolve_conflicts(history: OutputHistory, path: str, source: str, export: FileExport) -> str:
    """Return `source` with our side of each merge conflict whose sides differ only in the text of capabilities.

    A conflict in hand-written text remains. Raise if one has differences of both kinds.
    """
    if not (conflicts := find_conflicts(source.removeprefix(BOM))):
        return source
    versions, text = _list_versions(history, path, export), source.removeprefix(BOM)
    # A rule may quote a conflict.
    texts = [version.text for fragments in versions.values() for version in fragments]
    conflicts = [item for item in conflicts if not any(normalize_newlines(item[0]) in known for known in texts)]
    ours, theirs = (_split_conflict_side(path, text, conflicts, side, versions) for side in ("ours", "theirs"))
    for conflict, our_side, their_side in reversed(list(zip(conflicts, ours, theirs, strict=True))):
        if our_side.handwritten_lines == their_side.handwritten_lines:
            text = text[: conflict.start()] + conflict["ours"] + text[conflict.end() :]
        elif our_side.has_capability or their_side.has_capability:
            fix = "resolve it manually, keeping the text of the capabilities unchanged; then run `capkit build`"
            line = text.count("\n", 0, conflict.start()) + 1
            raise RefusedError("merge-conflict", "this conflict includes hand-written text", fix, path=path, line=line)
    return BOM + text if source.startswith(BOM) else text


class _ConflictSide(NamedTuple):
    handwritten_lines: list[str]
    has_capability: bool


def _split_conflict_side(
    path: str, text: str, conflicts: list[re.Match[str]], side: str, versions: Mapping[str, list[Fragment]]
) -> Iterator[_ConflictSide]:
    resolved, position, spans = "", 0, []
    for conflict in conflicts:
        resolved += text[position : conflict.start()]
        start = resolved.count("\n")
        spans.append(range(start, start + conflict[side].count("\n")))
        resolved, position = resolved + conflict[side], conflict.end()
    document = _parse_document(path, resolved + text[position:], versions)
    matches = locate_versions(document, versions)
    claimed = {index for match in matches.values() for index in match.span}
    if any(version.front_matter == document.front_matter for name in matches for version in versions[name]):
        claimed.update(range(document.body_start))
    for span in spans:
        lines = (document.lines[index].strip() for index in span if index not in claimed)
        yield _ConflictSide(list(filter(None, lines)), not claimed.isdisjoint(span))
