"""Find the paths and commands that rules name and the repository lacks."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Literal, NamedTuple
from urllib.parse import unquote

from capkit.git.queries import filter_ignored_paths, match_ignore_files
from capkit.git.tree import Tree
from capkit.grading.command_patterns import is_program
from capkit.state.repository_index import PathIndex, RenameIndex, TaskIndex, resolve_path
from capkit.static_analysis import RuleText
from capkit.text.edits import TASK_RUNNER_PATTERN

# Code blocks in other languages contain imports and sample data that resemble paths.
_MARKUP = re.compile(
    r"^[ \t]*(?P<fence>`{3,}|~{3,})(?:(?:sh|bash|shell|console|zsh)?[ \t\r]*\n(?P<script>.*?)|.*?)^[ \t]*(?P=fence)"
    r"|<!--.*?-->|``.+?``|\[[^\]\n]{0,200}\]\((?P<link>[^)\s#?]*)[^)\n]*\)|`(?P<span>[^`\n]+)`"
    r"|(?<![^\s(*])(?P<prose>@?[\w.][\w./-]{0,200}\.[a-z]{1,5})(?=[.,;:)*]*(?:\s|\Z))",
    re.DOTALL | re.MULTILINE,
)
_PATH = re.compile(r"((?:\.{0,2}/)*\.?\w[\w.-]*(?:/\.?\w[\w.-]*)*/?)(?:(?<=/)\*\*?|:\d+(?:-\d+)?|::[\w:]+)?")
_EXTENSION = re.compile(r"\.[a-z][a-z\d]{0,5}$")
_HOST = re.compile(r"[\w.-]+\.(?:com|org|net|io|dev|in|ai|co)(?:/|$)")
_PLACEHOLDER = re.compile(
    r"(?i:path/to|(?<![a-z])(?:foo|bar|baz|your|my|example|some|xxx+|xyz|name|new|yyyy|nnn+)(?![a-z]))"
    r"|\b(?:[Mm]y|[Yy]our|[Nn]ew|Foo|Some)[A-Z]|[a-z]Name\b|(?<![A-Za-z])[XN](?![A-Za-z])|\.\.\.|(?:^|/)file\d?\."
)
_UNTRACKED_PATH = re.compile(
    r"(?:^|/)(?:build|dist|out|output|target|bin|obj|node_modules|coverage|htmlcov|site|te?mp|logs?|venv|vendor"
    r"|__pycache__|\.(?:git|venv|cache|next|tox|te?mp|env[\w.]*))(?:/|$)|\.local\b|\.log$"
)
_SENTENCE_END = re.compile(r"[.!?]\s+(?=[A-Z`*])|\n\s*(?:\n|[-*+|] |\d+\. )")
_ABSENCE_CUE = re.compile(
    r"(?i)\b(?:(?:was|were|been|is|are) (?:removed|deleted|renamed|moved|replaced|gone)|no longer|former(?:ly)?"
    r"|previously|used to|the old|if (?:\S+ ){0,3}(?:exists?|present)|(?:not|n't) exist|there is no|git-?ignored)\b"
)
_CREATION_CUE = re.compile(
    r"(?i)\b(?:(?:re-?)?creat\w+|commit|add|introduce|generates?|no|not|never|instead of)(?: (?:an?|the|any|new))* \W*$"
)
_HYPOTHETICAL_CUE = re.compile(
    r"(?i)\b(?:e\.g|examples?|for instance|such as|like|creat\w+|generat\w+|writ\w+|sav\w+|output\w*|produc\w+|emit\w*"
    r"|add|new|put|place|stor\w+|cop(?:y|ies)|nam(?:ed|ing)|if|optional\w*|would|will|never|not|don't|avoid|bad|wrong"
    r"|upstream|external|(?:other|another|separate|sibling|their|user's|target) (?:repo|project)\w*|mkdir|touch)\b|→|>"
)
_READING_CUE = re.compile(
    r"(?i)\b(?:see|read|follow|consult|refer to|run|(?:documented|described|defined|lives?|is|are) in)"
    r":?(?: the)? \W*$"
)
_COMMAND = re.compile(
    r"(?:^|[;&|$] *)[ \t]*(?P<command>(?P<runner>make|just|(?:npm|pnpm|yarn|bun|mise) run|(?:pnpm|yarn)(?= +\w+:))"
    r" +(?P<task>\w[\w:-]*))(?=\s|$)",
    re.MULTILINE,
)
# Also the forms without `run`, whose task can be a subcommand. Only the base's manifests tell the two apart.
_POSSIBLE_COMMAND = re.compile(
    rf"(?:^|[;&|$] *)[ \t]*(?:\w+=\S* +)*(?P<command>(?P<runner>{TASK_RUNNER_PATTERN}) (?P<task>\w[\w:-]*))(?=\s|$)",
    re.MULTILINE,
)
_NOT_A_TASK = re.compile(r"sure|an?|the|it|changes|target|task|script|command|recipe|env|[A-Z_]+")
_DIRECTORY_CHANGE = re.compile(r"\bcd +(?:\.\.|[~/$<])|git clone")


class DeadReference(NamedTuple):
    rule: RuleText
    line: int
    kind: Literal["path", "command"]
    name: str
    # The path that `name` was renamed to, or the defined command that is most similar to it.
    replacement: str | None = None
    was_deleted: bool = False

    def format_problem(self) -> str:
        if self.kind == "command":
            return f"{self.rule.id} names `{self.name}`, which nothing defines"
        if self.replacement:
            return f"{self.rule.id} names {self.name}, which was renamed to {self.replacement}"
        return f"{self.rule.id} names {self.name}, which {'was deleted' if self.was_deleted else 'does not exist'}"

    def format_fix(self) -> str:
        if self.replacement and self.kind == "path":
            return f"replace it with {self.replacement}"
        return f"correct the {self.kind}" + (f" (did you mean `{self.replacement}`?)" if self.replacement else "")


class _PathMention(NamedTuple):
    rule: RuleText
    offset: int
    text: str
    # The name of the group of `_MARKUP` that contains it.
    markup: str

    @property
    def path(self) -> str:
        return posixpath.normpath(self.text).lstrip("/")

    def list_resolved_paths(self) -> list[str]:
        """Return the path from each directory that it may be relative to, or none if it may leave the repository."""
        return resolve_path(self.path, self.rule.directories)

    def split_sentence(self) -> tuple[str, str]:
        """Return the text of the sentence before and after the mention."""
        text, end = self.rule.text, self.offset + len(self.text)
        before, after = text[max(self.offset - 400, 0) : self.offset], text[end : end + 400]
        return _SENTENCE_END.split(before)[-1], _SENTENCE_END.split(after)[0]

    def allows_absence(self) -> bool:
        """Return whether the sentence says that the target is absent, or is to be created."""
        before, after = self.split_sentence()
        return self.markup != "link" and bool(_ABSENCE_CUE.search(f"{before} {after}") or _CREATION_CUE.search(before))


def find_dead_references(tree: Tree, rules: Sequence[RuleText]) -> list[DeadReference]:
    """Return each path and command in `rules` that `tree` lacks, once for each rule, in the order of `rules`."""
    index = PathIndex(tree)
    tasks = TaskIndex(index)
    missing = {rule: [item for item in _iter_path_mentions(rule) if _is_missing(item, index)] for rule in rules}
    # A pattern for directories matches only a path that ends with a slash.
    candidates = {f"{path}/" for items in missing.values() for item in items for path in item.list_resolved_paths()}
    ignored = filter_ignored_paths(tree.repo, candidates)
    references: dict[tuple[RuleText, str], DeadReference] = {}
    for rule, mentions in missing.items():
        paths = (
            _classify_missing_path(mention, index)
            for mention in mentions
            if ignored.isdisjoint(f"{path}/" for path in mention.list_resolved_paths())
        )
        for reference in (*filter(None, paths), *_iter_dead_commands(rule, tasks)):
            references.setdefault((rule, reference.name), reference)
    return list(references.values())


def _iter_path_mentions(rule: RuleText) -> Iterator[_PathMention]:
    for markup in _MARKUP.finditer(rule.text):
        if (group := markup.lastgroup) in (None, "fence"):
            continue
        for word in re.finditer(r"#.*|\S+", markup[group]):
            text = unquote(word[0]) if group == "link" else word[0].removeprefix("@" if group == "prose" else "")
            match = _PATH.fullmatch(text)
            if not match or _HOST.match(text) or text.startswith("/") or len(text) > 255:
                continue
            # A single word in code is more often an identifier or a subcommand than a path.
            if group == "link" or "/" in text or "." in text or re.fullmatch(r"[A-Z][a-z]+file", text):
                offset = markup.start(group) + word.start() + word[0].startswith("@")
                yield _PathMention(rule, offset, match[1], group)


def _is_missing(mention: _PathMention, index: PathIndex) -> bool:
    paths = mention.list_resolved_paths()
    return bool(paths) and mention.path not in mention.rule.bundled_files and not any(map(index.has_path, paths))


def _classify_missing_path(mention: _PathMention, index: PathIndex) -> DeadReference | None:
    """Return the dead reference, or None if `mention` may be anything other than a stale path."""
    path, is_link = mention.path, mention.markup == "link"
    if mention.allows_absence():
        return None
    reference = DeadReference(
        mention.rule, mention.rule.get_line(mention.offset), "path", mention.text.removeprefix("./")
    )
    former_path = next((item for item in mention.list_resolved_paths() if item in index.former_paths), None)
    # Rules often give a path relative to a package, or only a file's name.
    if current_paths := index.current_paths.list_by_suffix(path):
        is_anchored = is_link or "/" in path or path.endswith(".md")
        new_path = index.find_new_path(former_path) if former_path and is_anchored else None
        is_moved = new_path and (len(current_paths) == 1 or is_link)
        return reference._replace(replacement=new_path, was_deleted=True) if is_moved else None
    if not is_link and index.current_paths.has_module(path.lstrip("./")) and not path.endswith(".js"):
        return None
    if not former_path and (is_link or "/" in path or mention.markup == "span"):
        former_paths = index.former_paths.list_by_suffix(path)
        former_path = former_paths[0] if len(former_paths) == 1 and not _PLACEHOLDER.search(path) else None
    if former_path:
        new_path = index.find_new_path(former_path)
        is_dead = new_path or not _UNTRACKED_PATH.search(path)
        return reference._replace(replacement=new_path, was_deleted=True) if is_dead else None
    return reference if _is_expected_to_exist(mention, index) else None


def _is_expected_to_exist(mention: _PathMention, index: PathIndex) -> bool:
    """Return True if the rule presents `mention`, which is not in Git history, as a file of this repository."""
    path = mention.path
    if _PLACEHOLDER.search(path) or _UNTRACKED_PATH.search(path) or index.current_paths.has_module(path):
        return False
    if mention.markup == "link":
        return bool(_EXTENSION.search(path)) or mention.text.endswith("/")
    before, after = mention.split_sentence()
    if _HYPOTHETICAL_CUE.search(" ".join([*mention.rule.headings[-1:], before, after])) or path.startswith(".."):
        return False
    is_read = _READING_CUE.search(before) is not None
    if "/" not in path:
        return is_read and re.fullmatch(r"[A-Z_-]+\.md", path) is not None
    if not _EXTENSION.search(path) and not mention.text.endswith("/"):
        return False
    is_program = mention.text.startswith("./") and re.search(r"(?:^|[\n`])[ $]*\Z", before) and path.endswith(".sh")
    top_directory = path.partition("/")[0]
    has_top_directory = any(
        index.has_path(posixpath.join(base, top_directory)) for base in (*mention.rule.directories, "")
    )
    return bool(is_read or is_program or has_top_directory)


def _iter_command_mentions(rule: RuleText, pattern: re.Pattern[str]) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the offset and the match of each command in `rule` that is expected to run in this repository."""
    for markup in _MARKUP.finditer(rule.text):
        if (group := markup.lastgroup) not in ("script", "span") or _DIRECTORY_CHANGE.search(markup[0]):
            continue
        for match in pattern.finditer(markup[group]):
            offset = markup.start(group) + match.start("command")
            if not _PathMention(rule, offset, match["command"], group).allows_absence():
                yield offset, match


def _iter_dead_commands(rule: RuleText, tasks: TaskIndex) -> Iterator[DeadReference]:
    for offset, match in _iter_command_mentions(rule, _COMMAND):
        runner, task = match["runner"].split()[0], match["task"]
        # Yarn and Bun also run installed programs.
        may_be_program = runner in ("yarn", "bun") and is_program(task, ())
        if may_be_program or _NOT_A_TASK.fullmatch(task) or _PLACEHOLDER.search(task):
            continue
        if tasks.is_undefined(runner, task):
            similar = get_close_matches(task, tasks.list_tasks(runner), n=1, cutoff=0.7)
            replacement = f"{match['runner']} {similar[0]}" if similar else None
            yield DeadReference(rule, rule.get_line(offset), "command", match["command"], replacement)


class BrokenReference(NamedTuple):
    """A path or command in `rule` that one change removed or renamed."""

    rule: RuleText
    offset: int
    name: str
    # What Git history proves that it became.
    replacement: str | None


def find_broken_references(base: RenameIndex, result: RenameIndex, rules: Sequence[RuleText]) -> list[BrokenReference]:
    """Return the paths and commands in `rules` that resolve in `base` and not in `result`, in order of position."""
    references = [*_iter_broken_paths(base.paths, result.paths, rules)]
    references += (*_iter_broken_commands(base.tasks, result.tasks, rule) for rule in rules)
    return sorted(references, key=lambda reference: (reference.rule.file, reference.offset))


def _iter_broken_paths(base: PathIndex, result: PathIndex, rules: Sequence[RuleText]) -> Iterator[BrokenReference]:
    removed_names = {*path.split("/") for path in base.tree.files.keys() - result.tree.files.keys()}
    mentions = (*_iter_path_mentions(rule) for rule in rules if removed_names)
    removed = [
        (mention, path)
        for mention in mentions
        if posixpath.basename(mention.path) in removed_names and not mention.allows_absence()
        if (path := _find_removed_path(mention, base, result))
    ]
    if not removed:
        return
    # A file that leaves Git and becomes ignored, such as a build output, is still there for the agent.
    ignore_files = result.tree.read_many(path for path in result.tree.files if posixpath.basename(path) == ".gitignore")
    probes = {path: path if path in base.tree.files else f"{path}/file" for _, path in removed}
    ignored = match_ignore_files(list(probes.values()), ignore_files)
    for mention, path in removed:
        if probes[path] not in ignored:
            new_path = result.find_new_path(path)
            replacement = _format_replacement(mention, path, new_path) if new_path else None
            yield BrokenReference(mention.rule, mention.offset, mention.text, replacement)


def _find_removed_path(mention: _PathMention, base: PathIndex, result: PathIndex) -> str | None:
    """Return the path that `mention` resolves to in `base`, if it resolves to nothing in `result`."""
    paths = mention.list_resolved_paths()
    if mention.path in mention.rule.bundled_files or any(map(result.may_contain, paths)):
        return None
    has_namesake = bool(result.current_paths.list_by_suffix(mention.path))
    if path := next(filter(base.current_paths.__contains__, paths), None):
        # A bare name, such as `conftest.py`, can mean any file of that name.
        is_anchored = mention.markup == "link" or "/" in mention.text
        return path if is_anchored or not has_namesake or result.find_new_path(path) else None
    # Rules often give a path relative to a package, or only a file's name.
    candidates = base.current_paths.list_by_suffix(mention.path)
    return candidates[0] if len(candidates) == 1 and not has_namesake and mention.markup != "link" else None


def _format_replacement(mention: _PathMention, old_path: str, new_path: str) -> str:
    """Return `new_path` in the style in which `mention` names `old_path`."""
    new_path = new_path.removesuffix("/")
    directory = next(
        (item for item in mention.rule.directories if resolve_path(mention.path, [item])[:1] == [old_path]), None
    )
    prefix = old_path.removesuffix(mention.path)
    if directory and old_path != mention.path:
        name = posixpath.relpath(f"/{new_path}", f"/{directory}")
    else:
        name = new_path.removeprefix(prefix)
    name = f"./{name}" if mention.text.startswith("./") and not name.startswith("../") else name
    return f"{name}/" if mention.text.endswith("/") else name


def _iter_broken_commands(base: TaskIndex, result: TaskIndex, rule: RuleText) -> Iterator[BrokenReference]:
    for offset, match in _iter_command_mentions(rule, _POSSIBLE_COMMAND):
        runner, task = match["runner"].split()[0], match["task"]
        if task not in base.list_tasks(runner):
            continue
        is_removed = task not in result.list_tasks(runner)
        was_local, is_local = (index.is_defined(runner, task, rule.directories) for index in (base, result))
        if not is_removed and (is_local or not was_local):
            continue
        new_tasks = result.iter_later_tasks(runner, task)
        new_task = next((name for name in new_tasks if name in result.list_tasks(runner)), None)
        # A pattern rule or an included file that the change adds may define it now.
        is_undefined = is_removed and (result.is_undefined(runner, task) or base.is_open_ended(runner))
        if new_task or is_undefined:
            prefix = "npm run" if runner == "npm" else match["runner"]
            yield BrokenReference(rule, offset, match["command"], f"{prefix} {new_task}" if new_task else None)
