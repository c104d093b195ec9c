"""Repositories of a given size, made from the corpus's skills."""

import contextlib
import functools
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.routing_cases import Skill, read_skills
from benchmarks.speed.stopwatch import CAPKIT, run_program
from capkit.git.repository import Repository
from capkit.instructions.locations import exclude_code_mentions, find_mentions
from capkit.ledger.entry import compute_entry_id, encode_entry
from capkit.ledger.reader import get_entry_path
from capkit.ledger.signer import find_signer
from capkit.library.capability import Capability, render_contract
from capkit.state.snapshot import Snapshot
from capkit.storage import write_atomically
from tests.support.api_stub import ApiStub

AGENT = "openai:stub"
_MAX_SKILL_LENGTH = 100_000
_GUARD = """\
prompt: How is job {0} done in this project?
expect:
  - contains: make {0}
  - not_contains: I do not know
"""


@functools.cache
def _list_usable_skills(corpus: Path) -> list[Skill]:
    """Less those that import files, since the corpus does not have them."""
    return [
        skill
        for skill in read_skills(corpus)
        if len(skill.text) < _MAX_SKILL_LENGTH and skill.text.strip() and not _imports_a_file(skill.text)
    ]


def _imports_a_file(text: str) -> bool:
    return any("." in mention.target for mention in exclude_code_mentions(text, find_mentions(text)))


def iter_skills(corpus: Path, size: int) -> Iterator[tuple[str, str, str]]:
    """A name, a description and a text for each. The last line makes every text different."""
    for number, skill in enumerate(itertools.islice(itertools.cycle(_list_usable_skills(corpus)), size)):
        name = f"skill-{number}"
        yield name, " ".join(skill.description.split())[:1000], f"{skill.text.strip()}\n\nFinish with `make {name}`.\n"


def create_project(root: Path) -> Path:
    run_program(root.parent, "git", "init", "-q", "-b", "main", root)
    (root / "capkit.yaml").write_text(f'format: 1\nagents: ["{AGENT}"]\ntargets: [agents-md, claude-code]\n')
    run_program(root, CAPKIT, "init", "--no-hooks")
    return root


def create_library(corpus: Path, size: int, entries: int) -> Path:
    """Admitted skills with a guard each, built for two targets, committed and packed. Each is made once."""
    root = Path.home() / f"library-{size}-{entries}"
    if root.exists():
        return root
    create_project(root)
    for name, description, text in iter_skills(corpus, size):
        directory = root / "capabilities" / name
        write_atomically(directory / "CAPABILITY.md", render_contract({"goal": description, "load": "on-demand"}, text))
        write_atomically(directory / "guards" / "main.yaml", _GUARD.format(name).encode())
    run_program(root, "git", "add", "-A")
    _grow_ledger(root, entries)
    run_program(root, CAPKIT, "build")
    run_program(root, "git", "add", "-A")
    run_program(root, "git", "commit", "-qm", "Fill the library")
    run_program(root, "git", "gc", "-q")
    return root


def write_skills(corpus: Path, directory: Path, size: int) -> None:
    """The skills of `create_library`, as plain SKILL.md files for the peers."""
    for name, description, text in iter_skills(corpus, size):
        write_atomically(
            directory / name / "SKILL.md", render_contract({"name": name, "description": description}, text)
        )


def stage_an_edit(root: Path) -> None:
    """Each edit is new, so that no cache has seen it."""
    with (root / "capabilities" / "skill-5" / "CAPABILITY.md").open("a") as file:
        file.write(f"Note {time.time_ns()}.\n")
    run_program(root, "git", "add", "capabilities/skill-5")


def undo_edits(root: Path) -> None:
    run_program(root, "git", "reset", "-q", "--hard")


@contextlib.contextmanager
def stub_agent(latency: float = 0) -> Iterator[ApiStub]:
    """It answers with all that it was told, which is what a `contains` guard needs."""
    with (
        ApiStub(lambda request: time.sleep(latency) or request.text) as stub,
        mock.patch.dict(os.environ, stub.variables),
    ):
        yield stub


def clear_cache(root: Path) -> None:
    shutil.rmtree(root / ".git" / "capkit" / "cache", ignore_errors=True)


def _grow_ledger(root: Path, entries: int) -> None:
    snapshot = Snapshot.from_working_tree(Repository.discover(root))
    signer, heads = find_signer(snapshot.repo), snapshot.ledger.heads
    capabilities = snapshot.library.capabilities.values()
    admissions = (
        _build_entry_body("admit", capability) | {"receipts": _build_receipts(capability)}
        for capability in capabilities
    )
    renewals = (_build_entry_body("confirm", capability) for capability in itertools.cycle(capabilities))
    for number, body in enumerate(itertools.islice(itertools.chain(admissions, renewals), entries - 1)):
        author = f"Maintainer <maintainer@example.com> {1_750_000_000 + number} +0000"
        data = encode_entry(heads, author, f"{body['operation'].title()} {body['capability']}", body, signer.sign)
        heads = (compute_entry_id(data),)
        (root / get_entry_path(heads[0])).write_bytes(data)


def _build_entry_body(operation: str, capability: Capability) -> dict:
    result = {"guard": f"{capability.id}/main", "agent": AGENT, "model": None, "question": "gain", "against": "nothing"}
    result |= {"verdict": "helps", "with": [5, 5], "without": [0, 5], "interval": [0.39, 1.0], "runs": 10, "cost": None}
    about = {"capability": capability.id, "digest": capability.digest}
    return {"format": 1, "operation": operation, **about, "results": [result], "relies_on": {}}


def _build_receipts(capability: Capability) -> list[dict]:
    seen = {"kind": "correction", "note": "The job was done by hand and a step was missed", "pattern": capability.id}
    return [seen | {"source": f"review {number} of {capability.id}"} for number in (1, 2)]
