import asyncio
import os
import sys
import time

import pytest
from mcp import Client, StdioServerParameters

from capkit.api import Capkit, CapkitError
from capkit.economics.telemetry import read_occurrences
from capkit.inbox.store import InboxStore, ReceiptDraft, list_local_receipts
from capkit.state.snapshot import Snapshot
from capkit.state.watcher import _CLOCK_TICK_NS
from tests.support.waiting import wait_until


def wait_for_clock_tick(project):
    """Files changed within one clock tick of a load are always reread, which would hide an undetected change."""
    last_change_ns = max(path.lstat().st_ctime_ns for path in project.root.rglob("*"))
    wait_until(lambda: time.time_ns() > last_change_ns + _CLOCK_TICK_NS)


def open_after_clock_tick(project):
    wait_for_clock_tick(project)
    return Capkit(project.root)


def test_route_unchanged_library_is_not_reloaded(library, monkeypatch):
    kit = open_after_clock_tick(library)
    monkeypatch.delattr(Snapshot, "from_working_tree")
    assert kit.route("release").selected == kit.route("release").selected == ["summary", "release"]


@pytest.mark.parametrize("batch_size", [400, 0], ids=["small library", "library too large to scan"])
def test_route_detects_change_on_next_call(library, monkeypatch, batch_size):
    monkeypatch.setattr("capkit.state.watcher.SCAN_BATCH_SIZE", batch_size)
    kit = open_after_clock_tick(library)
    library.write("Makefile", "disc:\n")
    wait_for_clock_tick(library)
    assert "Makefile -> summary -> release" in kit.route("release").withheld["release"]
    library.write("Makefile", "dist:\n")
    wait_for_clock_tick(library)
    assert kit.route("release").selected == ["summary", "release"]
    library.write_rule("blue", "Use helm 4.", contract="triggers: [deploy]\n")
    wait_for_clock_tick(library)
    assert "helm 4" in kit.read("blue").text
    library.run_capkit("quarantine", "green", "--reason", "In doubt", status=0)
    assert kit.route("deploy").selected == ["blue"]


def test_route_detects_new_file_matching_trigger(project):
    project.write("db/old/notes.txt", "")
    project.commit()
    project.admit_rule("schema", "Use alembic.", "alembic", contract="invalidation_triggers: [{file: 'db/**/*.sql'}]\n")
    kit = open_after_clock_tick(project)
    assert kit.route("schema").selected == ["schema"]
    project.write("db/old/1.sql", "")
    assert kit.route("schema").selected == []


def test_route_invalid_library_raises_until_fixed(library):
    kit, path = open_after_clock_tick(library), "capabilities/release/CAPABILITY.md"
    valid_contract = library.read(path)
    library.write(path, "no front matter")
    for _ in range(2):
        with pytest.raises(CapkitError, match="front matter"):
            kit.route("release")
    library.write(path, valid_contract)
    assert kit.route("release").selected == ["summary", "release"]


def test_read_ineligible_capability_raises(library):
    library.write_rule("new", "Use ruff.")
    library.write("Makefile", "wheel:\n")
    kit = Capkit(library.root)
    for name, reason in [("new", "not built"), ("release", "stale"), ("publish", "network"), ("../x", "no capability")]:
        with pytest.raises(CapkitError, match=reason):
            kit.read(name)
    assert "twine" in kit.read("publish", allow="network").text


def test_record_outcome_updates_routing_occurrence(library):
    kit = Capkit(library.root)
    choice = kit.route("release")
    for invalid_value in (-1, float("nan"), float("inf")):
        with pytest.raises(CapkitError, match="seconds"):
            kit.record_outcome(choice.id, success=True, seconds=invalid_value)
    kit.record_outcome(choice.id, success=False, family="shipping", seconds=12)
    [occurrence] = read_occurrences(library.repo)
    assert (occurrence.family, occurrence.error, occurrence.seconds, occurrence.tokens) == ("shipping", 1, 12, None)


def test_mcp_server_serves_real_client(library):
    arguments = ["-m", "capkit", "mcp", "--repo", str(library.root)]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    head = library.run_git("rev-parse", "HEAD")

    async def run_session():
        async with Client(server, read_timeout_seconds=60) as client:

            async def call_tool(tool, **tool_arguments):
                result = await client.call_tool(tool, tool_arguments)
                return result.content[0].text if result.is_error else result.structured_content

            tools = {tool.name for tool in (await client.list_tools()).tools}
            assert tools == {"route", "read_capability", "queue_observation", "record_outcome"}
            choice = await call_tool("route", task="add a migration", paths=["db/1.sql"])
            assert choice["selected"] == ["migrations"]
            assert "Use alembic." in choice["text"]
            assert (await call_tool("route", task="deploy"))["ambiguous"] == ["blue", "green"]
            assert (await call_tool("read_capability", id="release"))["dependencies"] == ["summary"]
            assert 'write "release"' in await call_tool("read_capability", id="relase")
            await call_tool("record_outcome", id=choice["id"], success=True, interventions=0)
            assert "no task was routed" in await call_tool("record_outcome", id="made-up", success=True)
            for source in ("review 1", "review 2", "review 2"):
                await call_tool("queue_observation", note="Mail ops@corp.test first", kind="correction", source=source)
            assert "empty" in await call_tool("queue_observation", note=" ", kind="correction", source="review 3")
            library.write("Makefile", "wheel:\n")
            assert "release" in (await call_tool("route", task="release"))["withheld"]

    asyncio.run(run_session())
    logged = [
        (occurrence.family, occurrence.error, occurrence.ambiguity) for occurrence in read_occurrences(library.repo)
    ]
    assert logged == [("migrations", 0, 0), ("blue", None, 2)]
    drafts = InboxStore(library.repo).list_records(ReceiptDraft)
    assert [draft.state for draft in drafts] == ["waiting", "waiting"]
    assert "ops@" not in drafts[0].note
    assert (list_local_receipts(library.repo), library.run_git("rev-parse", "HEAD")) == ([], head)
