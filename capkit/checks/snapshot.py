"""The static checks of a snapshot. The commit hook runs them, so none calls a model or runs a command."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from capkit.cache import get_or_compute_many
from capkit.checks.references import check_references
from capkit.errors import CapkitError, Finding, filter_blocking
from capkit.git.repository import get_current_branch, list_default_refs, parse_branch_name
from capkit.git.tree import Blob, Tree, read_commit_tree, read_head_tree
from capkit.instructions.bypass import check_bypass
from capkit.instructions.lint import check_generated_files, lint_content, lint_file_references
from capkit.instructions.protected_settings import (
    digest_protected_settings,
    list_settings_files,
    read_protected_settings,
)
from capkit.ledger.reader import exceeds_ledger_limit
from capkit.library.capability import Capability
from capkit.library.config import Policy
from capkit.library.graph import check_graph
from capkit.library.layout import (
    CONFIG_FILE,
    GUARDS_DIRECTORY,
    LEDGER_DIRECTORY,
    get_capability_directory,
    matches_any_glob,
)
from capkit.state.personal import check_scope_location
from capkit.state.snapshot import Snapshot, exclude_removed
from capkit.state.staleness import check_triggers
lazy from capkit.checks.motif import lint_motif
lazy from capkit.ledger.history import report_changed_entry
lazy from capkit.replay.guard_lint import lint_guards
lazy from capkit.secret_scan import find_secrets

ALLOW_MARKER = "capkit:allow-secret"
_MAX_FINDINGS_PER_FILE = 20
_FIX = f"revoke it, and write a variable such as $NAME instead; if it is test data, add `{ALLOW_MARKER}` to the line"


def check_secrets(snapshot: Snapshot, capability: Capability) -> list[Finding]:
    """Return a finding for each line that contains a secret in `capability`, which is one of `snapshot`."""
    return _scan_library(snapshot)[capability.id]


@functools.lru_cache(maxsize=2)
def _scan_library(snapshot: Snapshot) -> Mapping[str, list[Finding]]:
    """Scan all capabilities whose digest is not cached, with one read from Git and one cache write."""
    capabilities = snapshot.library.capabilities

    def scan_capabilities(names: list[str]) -> dict[str, list[Finding]]:
        paths = {name: capabilities[name].repository_files for name in names}
        contents = snapshot.tree.read_many(path for name in names for path in paths[name])
        return {name: [item for path in paths[name] for item in _scan_file(path, contents[path])] for name in names}

    keys = {name: f"{name} {capability.file_digest}" for name, capability in capabilities.items()}
    return get_or_compute_many(snapshot.repo, "secrets", list[Finding], keys, scan_capabilities)


class _LintFindings(NamedTuple):
    content: list[Finding]
    guards: list[Finding]


@functools.lru_cache(maxsize=2)
def _lint_library(snapshot: Snapshot) -> Mapping[str, _LintFindings]:
    """Return the findings of each capability that depend only on its files and on the configuration."""
    capabilities, config = snapshot.library.capabilities, snapshot.config
    keys = {name: f"{name} {capability.file_digest} {config.digest}" for name, capability in capabilities.items()}

    def lint_uncached(names: list[str]) -> dict[str, _LintFindings]:
        return {
            name: _LintFindings(lint_content(capabilities[name]), lint_guards(capabilities[name], config))
            for name in names
        }

    return get_or_compute_many(snapshot.repo, "lint", _LintFindings, keys, lint_uncached)


def _scan_file(path: str, content: bytes) -> Iterator[Finding]:
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    text = content.decode(encoding, errors="replace")
    lines = text.split("\n")
    descriptions: dict[int, str] = {}
    line_number, index = 1, 0
    for span in sorted(span for span in find_secrets(text) if span.is_certain):
        line_number, index = line_number + text.count("\n", index, span.start), span.start
        if line_number not in descriptions and ALLOW_MARKER not in lines[line_number - 1]:
            descriptions[line_number] = span.description
    for line_number, description in list(descriptions.items())[:_MAX_FINDINGS_PER_FILE]:
        yield Finding(path, line_number, "secret", f"this line contains {description}", _FIX)


_MAX_LISTED_KEYS = 5


def check_settings_signed(base: Snapshot, result: Snapshot, policy: Policy) -> Iterator[Finding]:
    """Report each file whose protected settings differ between `base` and `result` without a new signed entry."""
    for path in _list_unsigned_paths(base.tree, result):
        if not matches_any_glob(path, policy.unmanaged):
            problem = f"{_describe_change(base.tree, result.tree, path)} changed with no signed entry"
            fix = "a key with the admin role runs `capkit configure --reason WHY`"
            yield Finding(path, 1, "unsigned-config", problem, fix, needs_signature=True)


def has_unsigned_settings(snapshot: Snapshot) -> bool:
    """Return whether the protected settings of `snapshot` differ from the ledger, HEAD or the default branch."""
    repo = snapshot.repo
    bases = [read_head_tree(repo), *(read_commit_tree(repo, ref) for ref in list_default_refs(repo))]
    differs_from_ledger = digest_protected_settings(snapshot.tree) != (_get_signed_digests(snapshot) or {})
    return differs_from_ledger or any(_list_unsigned_paths(base, snapshot) for base in bases)


def get_settings_changes(snapshot: Snapshot) -> dict[str, Blob | None]:
    """Return the settings files to commit with a `configure` entry. None removes a file."""
    head, tree = read_head_tree(snapshot.repo), snapshot.tree
    files = list_settings_files(head) | list_settings_files(tree)
    names = _list_changed_paths(digest_protected_settings(head), digest_protected_settings(tree))
    paths = {path for name in names for path in (name, files.get(name, name))}
    # A local edit of a .env file can hold a secret, so only the user commits it.
    return {
        path: tree.files.get(path)
        for path in sorted(paths)
        if head.files.get(path) != tree.files.get(path) and not path.lower().endswith(".env")
    }


def _list_unsigned_paths(base: Tree, result: Snapshot) -> list[str]:
    digests = digest_protected_settings(result.tree)
    changed = _list_changed_paths(digest_protected_settings(base), digests)
    signed = _get_signed_digests(result, base) if changed else None
    return [path for path in changed if signed is None or signed.get(path) != digests.get(path)]


def _list_changed_paths(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return sorted({key for key, _ in before.items() ^ after.items()})


def _get_signed_digests(snapshot: Snapshot, base: Tree | None = None) -> Mapping[str, str] | None:
    """Return the digests in the latest `configure` entry, or None if there is none that `base` lacks.

    An entry that `base` holds does not count, or a branch could restore the settings of an earlier signature.
    """
    entry = next((entry for entry in reversed(snapshot.ledger.entries) if entry.operation == "configure"), None)
    return None if entry is None or (base and entry.path in base.files) else entry.body.get("settings", {})


def _describe_change(base: Tree, result: Tree, path: str) -> str:
    if path not in list_settings_files(base) | list_settings_files(result):
        return "a script that an agent's settings run"
    changed = _list_changed_paths(read_protected_settings(base, path), read_protected_settings(result, path))
    keys = [f'"{key[:60]}"' for key in changed if key]
    if len(keys) > _MAX_LISTED_KEYS:
        keys[_MAX_LISTED_KEYS:] = [f"and {len(keys) - _MAX_LISTED_KEYS} more"]
    return f"an agent's settings ({', '.join(keys)})" if keys else "an agent's settings"


def check_has_guard(capability: Capability) -> Iterator[Finding]:
    if capability.reaches_agents and not capability.get_guards("guard"):
        path = f"{capability.directory}/{GUARDS_DIRECTORY}/main.yaml"
        fix = f"add {path} with a `prompt`, and under `expect` the checks that a correct answer passes"
        yield Finding(capability.path, 1, "no-guard", f"{capability.id} has no guard that fails without it", fix)


def check_config_signed(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.summary.config_digest != snapshot.config.digest:
        problem = "the agents, judge, targets or policy changed with no signed entry"
        fix = "a key with the admin role runs `capkit configure --reason WHY`"
        yield Finding(CONFIG_FILE, 1, "unsigned-config", problem, fix, needs_signature=True)


def check_work_in_progress(snapshot: Snapshot, committed: Tree | None = None) -> list[Finding]:
    """Check `snapshot`, the working tree or the index, against HEAD. `committed` is the tree of HEAD, if already
    read.
    """
    # This comes first, because listing the tree of HEAD could exhaust memory.
    if exceeds_ledger_limit(snapshot.summary.findings):
        return list(snapshot.summary.findings)
    head = committed or read_head_tree(snapshot.repo)
    policy_trees = _iter_policy_trees(head, snapshot.tree)
    try:
        findings = _check_against_head(snapshot, Snapshot(head))
    except CapkitError as error:
        if not is_warning_only(policy_trees):
            raise
        return downgrade_findings(error.findings)
    return downgrade_findings(findings) if filter_blocking(findings) and is_warning_only(policy_trees) else findings


def _check_against_head(snapshot: Snapshot, head: Snapshot) -> list[Finding]:
    if findings := check_config(snapshot):
        return findings
    findings = check_snapshot(snapshot, strict=False)
    findings += [replace(finding, level="note") for finding in check_config_signed(snapshot)]
    findings += [report_changed_entry(path, snapshot.tree) for path in _list_changed_entries(head, snapshot)]
    if CONFIG_FILE in head.tree.files and not snapshot.summary.findings and not snapshot.library.unreadable:
        findings += _check_new_text(head, snapshot)
        findings += check_references(head.tree, snapshot)
        unsigned = check_settings_signed(head, snapshot, snapshot.config.policy)
        findings += [replace(finding, level="note") for finding in unsigned]
    return list(dict.fromkeys(findings))


def is_warning_only(policy_trees: Iterable[Tree]) -> bool:
    """Return whether the first of `policy_trees` that has a configuration sets `enforcement: warn`."""
    snapshot = next((Snapshot(tree) for tree in policy_trees if CONFIG_FILE in tree.files), None)
    return snapshot is not None and not check_config(snapshot) and snapshot.config.policy.enforcement == "warn"


def downgrade_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Return `findings` as notes, followed by one that says how many would block under `enforcement: block`."""
    problem = f"policy.enforcement is warn; with block, {len(filter_blocking(findings))} of these would be refused"
    summary = Finding(CONFIG_FILE, 1, "not-enforced", problem, "", "note")
    return [*(replace(finding, level="note") for finding in findings), summary]


def _iter_policy_trees(head: Tree, tree: Tree) -> Iterator[Tree]:
    """Yield the trees that can hold the policy for committing `tree` on `head`, starting with the default branch's."""
    refs = list_default_refs(head.repo)
    if get_current_branch(head.repo) not in set(map(parse_branch_name, refs)):
        yield from (read_commit_tree(head.repo, ref, CONFIG_FILE) for ref in refs)
    yield from (head, tree)


def check_config(snapshot: Snapshot) -> list[Finding]:
    """Return the errors in the configuration file. Raise if the repository has none."""
    try:
        _ = snapshot.config
    except CapkitError as error:
        if CONFIG_FILE not in snapshot.tree.files:
            raise
        return list(error.findings)
    return []


def check_snapshot(snapshot: Snapshot, *, strict: bool) -> list[Finding]:
    """Run the checks that need only `snapshot`. Unless `strict`, generated files may be out of date after an edit."""
    # With an entry missing, every state after it would be wrong, and so would the findings that follow from them.
    if snapshot.summary.findings:
        return [*snapshot.summary.findings, *snapshot.library.findings]
    library = snapshot.library
    findings = [*library.findings, *_check_deleted(snapshot), *check_triggers(snapshot)]
    for capability in library.capabilities.values():
        findings += check_capability(snapshot, capability)
    if not library.unreadable:
        built = [capability.id for capability in snapshot.built]
        findings += check_graph(library.capabilities, built, removed=snapshot.states)
        findings += check_generated_files(snapshot, strict=strict)
    return findings


def check_capability(snapshot: Snapshot, capability: Capability) -> list[Finding]:
    lint = _lint_library(snapshot)[capability.id]
    findings = [*lint.content, *lint_file_references(capability, snapshot.tree), *lint.guards]
    findings += check_secrets(snapshot, capability)
    findings += check_scope_location(snapshot.repo, capability)
    if snapshot.library.is_motif(capability):
        findings += lint_motif(snapshot, capability)
    if snapshot.states[capability.id] not in ("inherited", "quarantined") and not _is_shortened(snapshot, capability):
        findings += check_has_guard(capability)
    return findings


def _is_shortened(snapshot: Snapshot, capability: Capability) -> bool:
    """Return whether `capability` is inherited and was edited only by deleting text, which needs no guard."""
    return capability.id in snapshot.edit_kinds and snapshot.recorded_states[capability.id].state == "inherited"


def _check_new_text(head: Snapshot, snapshot: Snapshot) -> list[Finding]:
    """Report instruction text that is in neither HEAD nor the default branch, from which a merge or cherry-pick may
    bring it.
    """
    unmanaged = snapshot.config.policy.unmanaged
    findings = check_bypass(head, snapshot, unmanaged)
    for ref in list_default_refs(snapshot.repo) if findings else ():
        accepted = Snapshot(read_commit_tree(snapshot.repo, ref))
        if accepted.tree.files != head.tree.files:
            lines = {finding.path: finding.line for finding in check_bypass(accepted, snapshot, unmanaged)}
            findings = [replace(new, line=max(new.line, lines[new.path])) for new in findings if new.path in lines]
    return findings


def _check_deleted(snapshot: Snapshot) -> Iterator[Finding]:
    library = snapshot.library
    for name, recorded in snapshot.recorded_states.items():
        if exclude_removed(recorded) and name not in library.capabilities and name not in library.unreadable:
            fix = f"restore the directory, or run `capkit retire {name} --reason WHY`"
            yield Finding(
                get_capability_directory(name), 1, "no-retirement", f"{name} was deleted with no retirement", fix
            )


def _list_changed_entries(head: Snapshot, snapshot: Snapshot) -> list[str]:
    changed = {
        path
        for path, blob in head.tree.list_files_under(LEDGER_DIRECTORY).items()
        if snapshot.tree.files.get(path) != blob
    }
    # A damaged file is not an entry, so it may be repaired.
    return [entry.path for entry in head.ledger.recorded if entry.path in changed] if changed else []
