"""Every `--json` key and stored field name in keys/ must still be produced. Additional keys are allowed.

`UPDATE_GOLDEN=1 pytest tests/golden` adds new keys to those files, and never removes one.
"""

import asyncio
import contextlib
import json
import os
import sqlite3
import sys

import pytest
from mcp import Client, StdioServerParameters

from tests.support.api_stub import ApiStub
from tests.support.command_list import AGENT, list_command_lines
from tests.support.drafting import DraftingAgent
from tests.support.golden import GOLDEN_DIRECTORY, KeyRecorder, read_golden_file
from tests.support.motifs import STEPS, write_motif
from tests.support.project import Project
from tests.support.rules import OTHER, RULE
from tests.support.team import add_remote
from tests.support.transcripts import build_claude_session, encode_json_lines

REASON = ("--reason", "Golden test")
REVIEWED_CONTRACT = "known_failure_modes: [Make is not installed]\npermissions: []\nside_effects: []\n"


@pytest.fixture
def recorder(git_repository):
    return KeyRecorder(git_repository)


@pytest.fixture
def stub(monkeypatch):
    """An API model that repeats its system message, and always knows the word `Python`."""
    with ApiStub(lambda request: f"{request.system} Python") as server:
        server.set_environment(monkeypatch)
        yield server


def configure_policy(recorder, policy):
    project = recorder.project
    project.write("capkit.yaml", f"{project.read('capkit.yaml')}policy: {json.dumps(policy)}\n")
    recorder.run("configure", *REASON)


def observe_pattern(recorder, pattern, count=2):
    for index in range(count):
        source = f"review {pattern} {index}"
        recorder.run("observe", f"Ignored {pattern}", "--kind", "correction", "--source", source, "--pattern", pattern)


def mine_session(recorder, session, *steps):
    path = recorder.project.root.parent / f"{session}.jsonl"
    path.write_text(encode_json_lines(build_claude_session(session, steps)))
    return recorder.run("mine", path)


def test_golden_files_cover_every_json_command():
    labels = [label for path in GOLDEN_DIRECTORY.iterdir() for label in read_golden_file(path)]
    successful = {label.removesuffix(" (exit 0)").partition(" --")[0] for label in labels if label.endswith("0)")}
    commands = {f"capkit {name}" for name, words in list_command_lines(as_json=True).items() if "--json" in words}

    assert commands - successful == set()


def test_error_documents_keep_keys(tmp_path):
    outside_repository = Project(tmp_path)
    outside_repository.write("costs.csv", "family,direct\ninvoices,1\n")
    finding_keys = {"path", "line", "rule", "problem", "fix", "level"}
    for name, words in list_command_lines(as_json=True).items():
        if "--json" not in words:
            continue
        documents = [outside_repository.run_capkit(*words, "--no-such-option", status=2, rule="usage").json]
        if name not in ("demo", "bench", "inbox accept"):
            documents.append(outside_repository.run_capkit(*words, status=2, rule="no-repository").json)
        for document in documents:
            assert document.keys() >= {"findings", "notes"}, name
            assert document["findings"][0].keys() >= finding_keys, name


def test_lifecycle_commands_keep_keys(recorder, project, agent):
    run = recorder.run
    project.run_git("switch", "-qc", "change")
    run("new", "tests", "--text", RULE, "--prompt", "How are tests run?", "--contains", "make check")
    run("admit", "tests", status=1, rule="too-few-receipts")
    observe_pattern(recorder, "tests")
    run("check")
    run("test", "tests", "--estimate")
    assert run("test", "tests", "--trials", 2, status=3)["results"][0]["verdict"] == "inconclusive"
    run("test", "tests")
    run("admit", "tests")
    run("gate", "--base", "main")
    run("trials")
    run("trials", 1)
    project.write_guard("tests", "second", "make")
    run("amend", "tests", *REASON)
    run("ledger", "undo", "tests", *REASON)
    run("quarantine", "tests", *REASON)
    run("reverify", "tests")
    run("waive", "tests", *REASON, "--no-commit")
    recorder.record_stored_fields()
    project.commit()
    run("retire", "tests", *REASON)
    run("policy", "review")
    run("restore", "tests")
    run("show", "tests")
    entry_id = run("log")["entries"][0]["id"]
    run("show", "tests", "--at", entry_id)
    run("show", "--at", entry_id)
    run("list")
    run("verify", "--base", "main")
    run("build")
    run("build", "--check")
    project.write("AGENTS.md", project.read("AGENTS.md") + "\nWrite dates in UTC.\n")
    run("sync", "--dry-run")
    project.run_git("checkout", "AGENTS.md")
    run("doctor")
    run("retire", "tests", *REASON)
    run("restore", "tests", "--candidate")
    agent.behave(knows="make check")
    assert run("test", "tests", "--fresh", status=1)["results"][0]["verdict"] == "no-effect"
    run("admit", "tests", status=1, rule="no-effect")
    agent.behave(fails=True)
    assert run("test", "tests", "--fresh", status=3)["results"][0]["verdict"] == "invalid"
    run("trials", "--failed")
    recorder.record_stored_fields()
    recorder.assert_keys_present("lifecycle")


def test_inbox_commands_keep_keys(recorder, project):
    run = recorder.run
    for session, correction in (("one", "No, use pnpm add here."), ("two", "Don't use tabs, we use spaces.")):
        mine_session(recorder, session, "user: Add zod.", "pass: npm install zod => added", f"user: {correction}")
    mine_session(recorder, "three", "user: Test it.", "fail: npm test => Missing script: test", "pass: make test => ok")
    mine_session(recorder, "four", "user: Update the client", "read: README.md", "read: Makefile", "pass: make codegen")
    project.write("unknown.json", "{}")
    run("mine", "unknown.json", status=2, rule="unknown-format")
    drafts = run("inbox")["drafts"]
    run("inbox", "show", drafts[0]["id"])
    run("inbox", "accept", drafts[0]["id"], "--pattern", "pnpm")
    observe_pattern(recorder, "packages")
    observe_pattern(recorder, "outage", 1)
    run("inbox", "match", "pnpm", "packages")
    recorder.record_stored_fields()
    run("inbox", "show", "packages")
    run("inbox")
    run("inbox", "publish")
    run("inbox", "unmatch", "pnpm")
    run("inbox", "drop", "outage", *REASON)
    run("inbox", "show", "outage")
    run("observe", "Ignored packages again", "--kind", "correction", "--source", "review 9")
    run("inbox", "publish")
    run("policy", "show", "packages")
    run("inbox", "expire", "--days", 0)
    run("inbox", "--all")
    run("log")
    recorder.record_stored_fields()
    recorder.assert_keys_present("inbox")


def test_policy_commands_keep_keys(recorder, git_repository, tmp_path):
    run = recorder.run
    run("init", "--agent", DraftingAgent(tmp_path / "agent.json").spec, "--no-hooks")
    for session, correction in (("one", "No, use pnpm add here."), ("two", "Don't use npm install, we use pnpm add.")):
        mine_session(recorder, session, "user: Add zod.", "pass: npm install zod => added", f"user: {correction}")
    run("inbox", "accept", "--all", "--pattern", "use-pnpm")
    run("draft", "use-pnpm", "--try")
    recorder.record_stored_fields()
    run("draft", "use-pnpm", "--pick", 1)
    run("admit", "use-pnpm")
    run("policy", "show", "use-pnpm")
    run("policy", "cases", "use-pnpm")
    run("policy", "review")
    run("policy", "codify", "use-pnpm", "--forbid", "npm install")
    run("policy", "relax", "use-pnpm")
    run("policy", "rebuild", "use-pnpm", "--pick", 2)
    recorder.record_stored_fields()
    recorder.assert_keys_present("policy")


def test_audit_commands_keep_keys(recorder, git_repository, stub, tmp_path):
    run = recorder.run
    git_repository.write("AGENTS.md", f"- {RULE}\n- Treat .py files as Python code.\n- {OTHER} See `docs/ports.md`.\n")
    git_repository.write("docs/ports.md", "Ports\n")
    git_repository.commit()
    git_repository.run_git("rm", "-q", "docs/ports.md")
    git_repository.commit()
    run("init", "--agent", "openai:stub", "--no-hooks")
    run("import", "--dry-run")
    useful, needless, unguarded = (row["id"] for row in run("import")["capabilities"])
    git_repository.write_guard(useful, "main", "make check")
    git_repository.write_guard(needless, "main", "Python")
    git_repository.commit()
    run("audit", "--offline")
    run("audit", "--estimate")
    shard_paths = []
    for index in range(3):
        path = tmp_path / f"shard-{index}.json"
        run("audit", "--shard", "1/1", "--output", path, *(["--after", *shard_paths] if shard_paths else []))
        recorder.record(f"shard file of round {index + 1}", json.loads(path.read_bytes()))
        shard_paths.append(path)
    git_repository.run_git("clone", "-q", ".", tmp_path / "clone")
    passing_reply, stub.reply = stub.reply, lambda request: request.system or "I do not know."
    path = tmp_path / "failed-confirmation.json"
    run("audit", "--shard", "1/1", "--output", path, "--after", *shard_paths[:2], project=Project(tmp_path / "clone"))
    recorder.record("shard file with a failed confirmation", json.loads(path.read_bytes()))
    stub.reply = passing_reply
    report = run("audit", "--combine", *shard_paths, "--output", tmp_path / "audit.json", status=1)
    assert [row["capability"] for row in report["results"] if row["action"] == "retire"] == [needless]
    recorder.record("audit file", json.loads((tmp_path / "audit.json").read_bytes()))
    run("audit", "--from", tmp_path / "audit.json", "--apply")
    run("audit", "--retired")
    run("trials", 1)
    run("report")
    run("log")
    stub.reply = lambda request: json.dumps({"prompt": "Which port?", "expect": [{"contains": "8443"}]})
    run("draft", unguarded)
    run("draft", "--accept", unguarded)
    recorder.record_stored_fields()
    recorder.assert_keys_present("audit")


def test_curation_commands_keep_keys(recorder, project, tmp_path):
    run = recorder.run
    configure_policy(recorder, {"scopes": {"organization": {"signers": 1}}})
    project.admit_rule("api", f"{RULE}\n{OTHER}", "make check")
    project.write_rule("web", "Before a push, `make check` must pass. Deploy with helm.", "helm")
    run("admit", "web")
    run("merge", status=1, rule="overlap")
    run("merge", "api", "web", "--into", "tests")
    run("merge", "--apply", "tests")
    run("merge", "tests")
    run("new", "brief", "--ephemeral", "--text", "Be terse.", "--prompt", "How long?", "--contains", "terse")
    observe_pattern(recorder, "brief")
    run("promote", "brief")
    run("show", "brief")
    run("promote", "brief")
    project.write_rule("format", "Format with `ruff format`.", "ruff format", contract=REVIEWED_CONTRACT)
    project.write_guard("format", "docs", "sphinx", check="not_contains", kind="counterexample")
    run("admit", "format")
    run("promote", "format")
    run("log")
    recorder.record_stored_fields()

    recorder.project = Project.create(tmp_path / "consumer")
    run("init", "--agent", AGENT, "--no-hooks")
    run("adopt", project.root, "format", "--commit", project.run_git("rev-parse", "HEAD"))
    run("admit", "format")
    recorder.record_stored_fields()
    run("adopt", "--list")
    run("adopt", "--update", "format")
    run("eject")
    recorder.assert_keys_present("curation")


def test_key_and_ledger_commands_keep_keys(recorder, project):
    run = recorder.run
    project.admit_rule("tests", RULE, "make check")
    admin_key = run("keys", "show")["key"]
    reviewer_key = run("keys", "new")["key"]
    run("keys", "use", admin_key)
    run("keys", "add", f"{reviewer_key}.pub", "--name", "reviewer@example.com", "--role", "admit")
    run("keys", "use", reviewer_key)
    project.run_git("config", "user.email", "reviewer@example.com")
    run("approve", "tests")
    project.run_git("config", "--unset", "user.email")
    run("keys", "use", admin_key)
    run("keys", "remove", "reviewer@example.com", *REASON)
    run("keys", "rotate")
    run("keys")
    run("keys", "list")
    run("keys", "export")

    project.run_git("switch", "-qc", "work")
    run("waive", "tests", *REASON)
    run("quarantine", "tests", *REASON)
    project.run_git("switch", "-q", "main")
    project.run_git("cherry-pick", "work")
    run("verify", status=1, rule="missing-parent")
    run("ledger", "rerecord")
    run("waive", "tests", *REASON)
    run("verify")
    run("log")
    lost_entry_path = project.run_git("diff", "--name-only", "HEAD~1", "HEAD", "--", "ledger").strip()
    project.run_git("reset", "-q", "--hard", "HEAD~1")
    run("ledger", "acknowledge", lost_entry_path, *REASON)
    run("ledger", "recover", *REASON)
    run("verify")
    run("log")
    recorder.record_stored_fields()
    recorder.assert_keys_present("ledger")


def test_team_commands_keep_keys(recorder, project, tmp_path):
    run = recorder.run
    remote = add_remote(project)
    project.run_git("push", "-q", "-u", "origin", "main")
    project.write_rule("tests", "Be helpful.", "make check")
    run("propose", "tests", "--no-push", status=1, rule="no-effect")
    project.write_rule("tests", RULE, "make check")
    branch = run("propose", "tests", "--no-push")["branch"]
    project.run_git("clone", "-q", "--bare", ".", tmp_path / "fork.git")
    run("propose", "--carry", f"{tmp_path / 'fork.git'}#{branch}", "--no-push")
    project.run_git("switch", "-q", branch)
    run("admit", "tests")
    head, base = project.run_git("rev-parse", "HEAD", "main").split()
    run("hook", "pre-push", "origin", stdin=f"refs/heads/{branch} {head} refs/heads/{branch} {'0' * len(head)}\n")
    project.run_git("push", "-q", "origin", branch)
    run("hook", "pre-receive", stdin=f"{base} {head} refs/heads/main\n", project=remote)
    for action in ("pre-commit", "pre-merge-commit", "install"):
        run("hook", action)
    (project.root / ".github/workflows/capkit-gate.yml").unlink()
    run("ci", "workflows", "--source", f"git+https://example.com/capkit@{head}")
    recorder.assert_keys_present("team")


def test_motif_commands_keep_keys(recorder, project, agent):
    run = recorder.run
    write_motif(project)
    run("admit", "tally")

    def start_run(input_json):
        result = run("run", "tally", "--allow", "write", "--input", "-", stdin=input_json, status=3)
        assert result["status"] == "waiting"
        return result["run"]

    while not run("autonomy", "tally")["eligible"]:
        run_id = start_run("{}")
        run("run", "--resume", run_id, "--approve", "2-act")
        run("run", "--resume", run_id, "--accept")
    run("autonomy", "tally", "--raise", *REASON)
    run_id = start_run('{"fail": true}')
    run("run", "--resume", run_id, "--approve", "2-act", status=3, rule="step-failed")
    run("run", "--resume", run_id, "--abandon")
    run("run", "--list")
    run("autonomy", "tally")
    agent.behave(knows='{"size": 2}')
    write_motif(project, "ask", steps=STEPS | {"look": {"agent": "Give a size."}})
    assert run("run", "ask", "--try", "--allow", "write", status=3)["status"] == "waiting"
    run("run", "--install", "invoice-mismatch")
    run("log")
    recorder.record_stored_fields()
    recorder.assert_keys_present("motifs")


def test_economics_commands_keep_keys(recorder, project):
    run = recorder.run
    project.write_rule("tests", RULE, "make check", contract="invalidation_triggers: [{file: README.md}]\n")
    run("admit", "tests")
    observe_pattern(recorder, "tests", 1)
    observe_pattern(recorder, "style")
    header = "family,capability,time,baseline,direct,labour,maintenance,recovery,interventions,error,seconds,ambiguity"
    rows = [f"invoices,tests,2026-03-{day:02},20,{15 - day},1,0,0,{day % 2},0,{30 - day},0" for day in range(1, 13)]
    run("record", "-", stdin="\n".join([header, *rows]))
    run("record", "--share")
    run("report")
    run("policy", "show", "tests")
    run("policy", "review")
    recorder.record_stored_fields()
    project.write("README.md", "Changed.\n")
    run("list")
    run("show", "tests")
    run("report")
    run("reverify")
    run("record", "--forget", "invoices")
    run("log")
    recorder.record_stored_fields()
    recorder.assert_keys_present("economics")


def test_bench_command_keeps_keys(recorder, git_repository, stub):
    task = "{id: port, prompt: Which port, expect: [contains: 8443], lesson: The port is 8443.}"
    git_repository.write("family.yaml", f"rounds: 3\naudit_every: 3\ntasks: [{task}]")
    recorder.run("bench", "family.yaml", "--agent", "openai:stub", "--correction-cost", 1000)
    recorder.assert_keys_present("bench")


def test_routing_commands_and_mcp_tools_keep_keys(recorder, project):
    run = recorder.run
    project.write_rule("build", "Build with `make dist`.", "make dist", contract="preconditions: {facts: [It is C]}\n")
    project.write_rule("release", "Sign the release tag.", "release tag", contract="dependencies: [build]\n")
    run("admit", "build", "release")
    run("route", "release", "--explain")
    run("build", "--for", "release")
    run("graph")
    run("graph", "build")
    event = json.dumps({"prompt": "write the release notes", "cwd": str(project.root)})
    run("new", "release-notes", "--ephemeral", "--text", "Write release notes.", "--prompt", "How?", "--contains", "a")
    recorder.record("route --hook", project.run_capkit("route", "--hook", stdin=event, status=0).json)
    arguments = ["-m", "capkit", "mcp", "--repo", str(project.root)]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    async def call_tools():
        async with Client(server, read_timeout_seconds=60) as client:

            async def call_tool(name, **tool_arguments):
                result = await client.call_tool(name, tool_arguments)
                assert not result.is_error, result.content
                recorder.record(f"MCP result of {name}", result.structured_content)
                return result.structured_content

            for tool in (await client.list_tools()).tools:
                recorder.record(f"MCP parameters of {tool.name}", dict.fromkeys(tool.input_schema["properties"]))
            choice = await call_tool("route", task="release")
            await call_tool("read_capability", id="release")
            await call_tool("queue_observation", note="Ran pytest", kind="correction", source="review 1")
            await call_tool("record_outcome", id=choice["id"], success=True, seconds=1, tokens=2, interventions=0)

    asyncio.run(call_tools())
    recorder.record_stored_fields()
    recorder.assert_keys_present("routing")


def test_trials_command_reads_every_stored_field(recorder, project):
    project.write_rule("tests", RULE, "make check")
    project.run_capkit("test", "tests", status=0)
    body = {
        "started": 1.5,
        "seconds": 2.5,
        "answer": "Ran it.",
        "tool_calls": [{"name": "shell", "arguments": "ls", "result": "a.txt"}],
        "usage": {"input": 1, "cache_read": 2, "cache_write": 4, "output": 8},
        "cost": "0.10",
        "known_cost": "0.10",
        "model": "model-1",
        "failed_check": "contains",
        "error": {"trouble": "error", "cause": "timeout", "fix": "retry", "pending": False},
        "retry": True,
    }
    with contextlib.closing(sqlite3.connect(project.root / ".git/capkit/trials/trials.sqlite")) as database, database:
        database.execute("UPDATE trials SET body = ? WHERE id = 1", [json.dumps(body)])

    trial = recorder.run("trials", 1)

    assert body["tool_calls"][0].items() <= trial["tool_calls"][0].items()
    assert (trial["answer"], trial["model"], trial["cost"], trial["outcome"]) == ("Ran it.", "model-1", 0.1, "error")
    recorder.assert_keys_present("trial")


def test_scan_command_keeps_keys(recorder, project, tmp_path):
    project.write("AGENTS.md", "- Never run `git stash`.\n- Keep functions short.\n")
    project.write("CLAUDE.md", "Be brief.\n")
    transcript = tmp_path / "session.jsonl"
    transcript.write_text(encode_json_lines(build_claude_session("one", ["pass: git stash"])).replace("2026", "2999"))
    recorder.run("scan", transcript)
    recorder.run("scan", "--save", "AGENTS.md:1")
    recorder.assert_keys_present("scan")
