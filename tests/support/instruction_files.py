"""Build instruction files in memory, and read the generated files."""

import dataclasses
import re

from capkit.instructions.build import store_build_blobs
from capkit.library.config import Config
from capkit.recording.writer import PendingEntry, get_capability_blobs, record_decisions

ALL_TARGETS = ("agents-md", "claude-code", "cursor", "copilot", "gemini", "skills")


def build_tree(project, targets=("agents-md",), *, without=(), text=None):
    """Return the working tree with every capability built, regardless of the ledger."""
    snapshot = project.snapshot()
    assert not snapshot.library.findings
    capabilities = [
        dataclasses.replace(capability, text=text) if text else capability
        for capability in snapshot.library.capabilities.values()
        if capability.id not in without
    ]
    return snapshot.tree.with_changes(store_build_blobs(snapshot.tree, Config(targets=tuple(targets)), capabilities))


def read_exported_files(tree):
    paths = [path for path in tree.files if not path.startswith(("capabilities/", "ledger/"))]
    return {path: data.decode() for path, data in tree.read_many(paths).items()}


def set_targets(project, *targets):
    text = re.sub(r"(?m)^targets:.*\n(  - .*\n)*", f"targets: [{', '.join(targets)}]\n", project.read("capkit.yaml"))
    project.write("capkit.yaml", text)


def record_admissions(project, *names):
    """Record the capabilities in `names` as inherited, without a replay."""
    capabilities = [project.snapshot().get_capability(name) for name in names]
    body = {"operation": "inherit", "capabilities": {capability.id: capability.digest for capability in capabilities}}
    files = {path: blob for capability in capabilities for path, blob in get_capability_blobs(capability).items()}
    record_decisions(project.repo, [PendingEntry("Accept", body, files)], commit=True)


def add_rule(project, name, text, **options):
    project.write_rule(name, text, "yes", **options)
    record_admissions(project, name)


def create_symlink(project, path, target):
    file = project.root / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    file.symlink_to(target)
