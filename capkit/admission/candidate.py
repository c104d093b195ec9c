"""Write a new candidate into the shared library or into the user's personal directory."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import InputError, RefusedError
from capkit.git.objects import store_blobs
from capkit.git.repository import Repository
from capkit.library.capability import Capability, render_contract
from capkit.library.layout import CONTRACT_FILE, GUARDS_DIRECTORY, get_capability_directory, is_valid_id
from capkit.library.loader import read_capability
from capkit.state.personal import format_personal_directory, get_personal_directory
from capkit.transaction import lock_repository, write_contents
lazy from capkit.library.contract import Contract

_EMPTY_CHECK = [{"contains": None}]


def require_unused_id(repo: Repository, name: str, *, otherwise: str = "edit it, or choose another id") -> None:
    if not is_valid_id(name):
        suggestion = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
        example = f'write "{suggestion}"' if is_valid_id(suggestion) else 'write one such as "run-tests"'
        raise InputError("bad-id", f'"{name}" cannot be an id', f"{example}: lower-case letters, digits and hyphens")
    directory = repo.root / get_capability_directory(name)
    if directory.exists() or directory.resolve() != directory:
        reason = "exists already" if directory.resolve() == directory else "is or is under a symlink"
        raise RefusedError("exists", f"{get_capability_directory(name)} {reason}", otherwise)


def write_rule(
    repo: Repository,
    name: str,
    *,
    text: str | None,
    prompt: str | None,
    expect: Sequence[Mapping[str, str]],
    goal: str | None = None,
    paths: Sequence[str] = (),
    ephemeral: bool = False,
) -> list[str]:
    """Write a rule with one guard, and return the paths. Omitted values stay empty, and `capkit check` reports them."""
    first_line = (text or "").strip().partition("\n")[0].rstrip(".")
    contract: Contract = {"goal": goal or first_line or name.replace("-", " ").capitalize()}
    if paths:
        contract |= {"load": "paths", "preconditions": {"paths": list(paths)}}
    guards: dict[str, dict[str, Any]] = {"main": {"prompt": prompt, "expect": list(expect) or _EMPTY_CHECK}}
    if prompt and expect:
        preview_candidate(repo, name, contract, text or "", guards)
    if ephemeral:
        return write_ephemeral(repo, name, _render_files({"scope": "ephemeral", **contract}, text or "", guards))
    return _write_shared(repo, name, _render_files(contract, text or "", guards))


def write_candidate(
    repo: Repository, name: str, contract: Contract, text: str, guards: Mapping[str, Mapping[str, Any]]
) -> list[str]:
    """Validate and write a candidate, and return the paths. An invalid candidate writes nothing."""
    preview_candidate(repo, name, contract, text, guards)
    return _write_shared(repo, name, _render_files(contract, text, guards))


def preview_candidate(
    repo: Repository, name: str, contract: Contract, text: str, guards: Mapping[str, Mapping[str, Any]]
) -> Capability:
    """Return the capability that `write_candidate` would write. Its blobs are stored in Git, so it can be replayed."""
    contents = _render_files(contract, text, guards)
    return read_capability(name, store_blobs(repo, contents), contents)


def _render_files(contract: Contract, text: str, guards: Mapping[str, Mapping[str, Any]]) -> dict[str, bytes]:
    files = {f"{GUARDS_DIRECTORY}/{guard}.yaml": dump_yaml(dict(fields)).encode() for guard, fields in guards.items()}
    return {CONTRACT_FILE: render_contract(contract, text.strip("\n") + "\n"), **files}


def _write_shared(repo: Repository, name: str, contents: Mapping[str, bytes]) -> list[str]:
    files = {f"{get_capability_directory(name)}/{file}": data for file, data in contents.items()}
    with lock_repository(repo):
        require_unused_id(repo, name)
        write_contents(repo, files)
    return list(files)


def require_unused_personal_id(repo: Repository, name: str) -> None:
    if (get_personal_directory(repo) / name).exists():
        raise RefusedError(
            "exists", f"{format_personal_directory(repo, name)} exists already", "edit it, or choose another id"
        )


def write_ephemeral(repo: Repository, name: str, contents: Mapping[str, bytes]) -> list[str]:
    """Write `contents` as the personal capability `name`, and return the paths to show."""
    with lock_repository(repo):
        require_unused_personal_id(repo, name)
        write_contents(repo, {str(get_personal_directory(repo) / name / file): data for file, data in contents.items()})
    return [f"{format_personal_directory(repo, name)}/{file}" for file in contents]
