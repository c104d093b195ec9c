import csv
import json
import re
import shutil
from collections import Counter

import pytest

from capkit.transcripts.reader import TranscriptFile
from tests.support.transcripts import build_claude_session, encode_json_lines

NO_STASH = "- Never run `git stash`.\n"
LINT_FIRST = "- Run `make lint` before `git commit`.\n"
OUTCOMES = ("followed", "violated", "not_applicable", "unknown")


def get_counts(rule):
    return tuple(rule[outcome] for outcome in OUTCOMES)


def test_scan_corpus_sessions_reproduces_expected_table(git_repository, commit_at, corpus):
    rules = {
        "lint-before-commit": "Always run `mise run lint` before you commit.",
        "test-before-push": "Before pushing, run `mise run test:ci`.",
        "no-stash": "Don't use `git stash`, it loses work.",
        "no-find": "Never run `find`.",
        "no-amend": "Do not run `git commit --amend`.",
    }
    commit_at("2025-01-01", {"AGENTS.md": "".join(f"- {text}\n" for text in rules.values())})
    directory = corpus / "sessions" / "entireio+cli"
    rows = list(csv.DictReader((directory / "expected.tsv").read_text().splitlines(), delimiter="\t"))

    document = git_repository.run_capkit("scan", directory, "--json", status=0).json

    for column, rule in zip(rules, document["rules"], strict=True):
        expected = Counter(row[column] for row in rows)
        assert get_counts(rule) == tuple(expected[outcome] for outcome in OUTCOMES)
        violating_ids = {row["session"] for row in rows if row[column] == "violated"}
        assert {violation["session"] for violation in rule["violations"]} == violating_ids


def test_scan_without_init_counts_sessions_and_changes_no_file(git_repository, commit_at, record_session, scan):
    commit_at("2026-01-01", {"AGENTS.md": f"# Git\n\n{LINT_FIRST}- Keep functions short.\n"})
    record_session("ordered", "pass: make lint && git commit -m x")
    path = record_session("reversed", "pass: ls", "pass: cd app && git commit -m x; make lint")
    record_session("idle", "pass: echo 'git commit'", "refuse: git commit")

    checked, unchecked = scan()["rules"]

    assert (checked["file"], checked["line"], checked["tokens"]) == ("AGENTS.md", 3, 10)
    assert (get_counts(checked), get_counts(unchecked)) == ((1, 1, 1, 0), (0, 0, 0, 3))
    (violation,) = checked["violations"]
    assert (violation["session"], violation["command"]) == ("reversed", "git commit -m x")
    line_number = int(violation["source"].rpartition(":")[2])
    assert "git commit -m x" in path.read_text().splitlines()[line_number - 1]
    assert git_repository.run_git("status", "--porcelain", "--ignored") == ""


def test_scan_session_before_rule_counts_as_baseline(commit_at, record_session, scan):
    commit_at("2026-01-01", {"AGENTS.md": NO_STASH})
    commit_at("2026-01-15", {"AGENTS.md": "Be brief.\n"})
    commit_at("2026-02-01", {"AGENTS.md": NO_STASH})
    commit_at("2026-04-01", {"AGENTS.md": "", "CLAUDE.md": "# Git\n\n* **Never** run `git stash`\n"})
    record_session("early", "pass: git stash", date="2026-01-20")
    record_session("late", "pass: git stash", date="2026-03-01")

    (rule,) = scan()["rules"]

    assert [violation["session"] for violation in rule["violations"]] == ["late"]
    assert (rule["baseline"]["violated"], rule["written"]) == (1, "2026-02-01T00:00:00+00:00")


def test_scan_uncommitted_rule_has_only_baseline(git_repository, commit_at, record_session, scan):
    commit_at("2026-01-01", {"AGENTS.md": LINT_FIRST})
    git_repository.write("AGENTS.md", LINT_FIRST + NO_STASH)
    record_session("earlier", "pass: git stash")

    rule = scan()["rules"][1]

    assert (rule["violated"], rule["baseline"]["violated"]) == (0, 1)


@pytest.mark.parametrize("output", ["Permission to use Bash has been denied.", "PreToolUse:Bash hook error: no"])
def test_scan_blocked_call_is_no_violation(commit_at, record_session, scan, output):
    commit_at("2026-01-01", {"AGENTS.md": NO_STASH})
    path = record_session("blocked", "fail: git stash")
    path.write_text(path.read_text().replace("Exit code 1\\n", output))

    assert get_counts(scan()["rules"][0]) == (1, 0, 0, 0)


def test_scan_merges_subagent_file_by_time(commit_at, record_session, session_directory, scan):
    commit_at("2026-01-01", {"AGENTS.md": LINT_FIRST})
    record_session("parent", "pass: ls", "pass: ls", "pass: git commit")
    records = [
        record | {"sessionId": "parent"} for record in build_claude_session("child", ["edit", "pass: make lint"])
    ]
    (session_directory / "subagent.jsonl").write_text(encode_json_lines(records))

    assert get_counts(scan()["rules"][0]) == (1, 0, 0, 0)


def test_scan_resumed_session_counts_violation_once(commit_at, record_session, session_directory, scan):
    commit_at("2026-01-01", {"AGENTS.md": NO_STASH})
    text = record_session("first", "pass: git stash").read_text()
    (session_directory / "resumed.jsonl").write_text(text.replace('"first"', '"resumed"'))

    assert get_counts(scan()["rules"][0]) == (0, 1, 0, 0)


def test_scan_damaged_record_gives_unknown(commit_at, record_session, scan):
    commit_at("2026-01-01", {"AGENTS.md": LINT_FIRST})
    path = record_session("damaged", "pass: make lint", "pass: git commit")
    path.write_text(re.sub(r'"make lint".*', "", path.read_text()))

    document = scan()

    assert get_counts(document["rules"][0]) == (0, 0, 0, 1)
    assert [finding["rule"] for finding in document["findings"] if finding["path"] == str(path)] == ["damaged-records"]


def test_scan_nested_rule_applies_only_in_its_directory(commit_at, record_session, scan):
    commit_at("2026-01-01", {"web/AGENTS.md": "- Never run `npm install`.\n- Never edit `dist/`.\n"})
    record_session("inside", "edit: /srv/app/web/a.js", "pass: npm install")
    record_session("outside", "edit: /srv/app/api/a.js", "edit: /srv/app/dist/a.js", "pass: npm install")
    record_session("both", "edit: /srv/app/web/dist/a.js", "edit: /srv/app/api/a.js", "pass: npm install")

    command_rule, path_rule = scan()["rules"]

    assert (get_counts(command_rule), get_counts(path_rule)) == ((0, 1, 1, 1), (1, 1, 1, 0))


def test_scan_redacts_secret_in_every_output(git_repository, commit_at, record_session, session_directory, tmp_path):
    commit_at("2026-01-01", {"AGENTS.md": "- Never run `curl`.\n"})
    record_session("leak", "pass: curl -u 'admin:hunter2 Xq9z' '<script>alert(1)</script>'")

    outputs = [git_repository.run_capkit("scan", session_directory, option).output for option in ("--json", "--all")]
    for name in ("scan.html", "scan.md"):
        git_repository.run_capkit("scan", session_directory, "--output", tmp_path / name, status=0)
        outputs.append((tmp_path / name).read_text())
    cache_files = [path for path in git_repository.repo.state_directory.rglob("*") if path.is_file()]

    assert all("curl" in output and "alert" in output for output in outputs)
    assert all("<script>" not in output.replace("\\<", "") for output in outputs[2:])
    for output in [*outputs, *(path.read_text(errors="replace") for path in cache_files)]:
        assert "hunter2" not in output and "Xq9z" not in output


def test_scan_repeated_reads_only_changed_files(commit_at, record_session, scan, monkeypatch):
    commit_at("2026-01-01", {"AGENTS.md": NO_STASH})
    record_session("old", "pass: git stash")
    record_session("growing", "pass: ls")
    scan()
    record_session("growing", "pass: ls", "pass: git stash")
    read_names, iter_items = set(), TranscriptFile.iter_items
    monkeypatch.setattr(TranscriptFile, "iter_items", lambda file: read_names.add(file.path.name) or iter_items(file))

    assert scan()["rules"][0]["violated"] == 2
    assert read_names == {"growing.jsonl"}


def test_scan_without_paths_finds_only_repository_sessions(git_repository, commit_at, record_session, home):
    commit_at("2026-01-01", {"AGENTS.md": NO_STASH})
    directory = home / ".claude" / "projects" / re.sub("[^A-Za-z0-9]", "-", str(git_repository.root))
    directory.mkdir(parents=True)
    shutil.copy(record_session("here", "pass: git stash", cwd=str(git_repository.root)), directory)
    shutil.copy(record_session("elsewhere", "pass: git stash"), directory)

    (rule,) = git_repository.run_capkit("scan", "--json", status=0).json["rules"]

    assert [violation["session"] for violation in rule["violations"]] == ["here"]


@pytest.mark.parametrize(("content", "rule"), [(None, "unreadable"), (json.dumps({"a": 1}), "unknown-format")])
def test_scan_unreadable_named_file_exits_2(git_repository, tmp_path, content, rule):
    if content:
        (tmp_path / "session.json").write_text(content)

    git_repository.run_capkit("scan", tmp_path / "session.json", status=2, rule=rule)


def test_scan_summary_fits_one_screen(git_repository, commit_at, record_session, session_directory):
    commit_at("2026-01-01", {"AGENTS.md": "".join(f"- Never run `make step{number}`.\n" for number in range(40))})
    record_session("careless", *(f"pass: make step{number}" for number in range(40)))

    lines = git_repository.run_capkit("scan", session_directory, status=0).stdout.splitlines()

    assert lines[0] == "Most violated (3 of 40)" and len(lines) <= 30


def test_scan_in_worker_processes_gives_same_result(commit_at, record_session, scan, monkeypatch):
    commit_at("2026-01-01", {"AGENTS.md": NO_STASH + LINT_FIRST})
    for number, command in enumerate(["git stash", "git commit", "make lint; git commit"]):
        record_session(f"session-{number}", f"pass: {command}")
    expected = scan()
    for number, command in enumerate(["git stash", "git commit", "make lint; git commit"]):
        record_session(f"session-{number}", f"pass: {command}")
    monkeypatch.setattr("capkit.scan.sessions._MIN_BYTES_PER_WORKER", 1)
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)

    assert scan() == expected and [rule["violated"] for rule in expected["rules"]] == [1, 1]


def test_scan_nested_codex_subagents_count_as_root_session(commit_at, session_directory, scan):
    commit_at("2026-01-01", {"AGENTS.md": LINT_FIRST})
    threads = [("root", None, "make lint"), ("child", "root", "ls"), ("a-grandchild", "child", "git commit")]
    for minute, (thread, parent, command) in enumerate(threads):
        source = {"subagent": {"thread_spawn": {"parent_thread_id": parent}}} if parent else "cli"
        payloads = [
            ("session_meta", {"id": thread, "source": source}),
            ("event_msg", {"type": "exec_command_end", "call_id": "call", "command": command.split(), "exit_code": 0}),
            ("event_msg", {"type": "agent_message", "message": "Done."}),
        ]
        time = f"2026-03-01T10:0{minute}:00Z"
        records = [{"timestamp": time, "type": kind, "payload": payload} for kind, payload in payloads]
        (session_directory / f"{thread}.jsonl").write_text(encode_json_lines(records))

    assert get_counts(scan()["rules"][0]) == (1, 0, 0, 0)


def test_scan_secrets_in_rules_are_in_no_output(commit_at, git_repository, tmp_path):
    rules = [
        "Password: Kx7vQpz93mWt for staging.",
        "Use `DB_PASSWORD=Otter55Cobalt make test` to test.",
        *(f"{word} run `mysql -u root -pZebra77Quartz db` before `git commit`." for word in ("Always", "Never")),
        *["Always run `./scripts/missing.sh --token Yak93jdPq0Lm2x` before committing."] * 2,
    ]
    commit_at("2026-01-01", {"AGENTS.md": "".join(f"- {rule}\n" for rule in rules), "scripts/build.sh": ""})
    reports = [tmp_path / "scan.html", tmp_path / "scan.md"]

    # All runs after the first read the rules from the cache.
    options = [["--all"], ["--json"], *(["--output", report] for report in reports)]
    output = "".join(git_repository.run_capkit("scan", *arguments, status=0).output for arguments in options)
    output += "".join(report.read_text() for report in reports)

    assert "staging" in output
    assert [word for word in ("kx7vq", "otter55", "zebra77", "yak93") if word in output.lower()] == []


def test_scan_required_command_inside_task_or_script_is_unknown(commit_at, record_session, scan):
    files = {
        "AGENTS.md": LINT_FIRST,
        "Makefile": "lint:\n\truff check\ncheck: lint\n\tpytest\ndocs:\n\tsphinx # no lint\n",
        "scripts/ci.sh": "make check\n",
        "package.json": '{"scripts": {"verify": "sh scripts/ci.sh"}}',
    }
    commit_at("2026-01-01", files)
    for index, command in enumerate(("make lint", "make docs", "make check", "bash scripts/ci.sh", "npm run verify")):
        record_session(f"session-{index}", f"pass: {command}", "pass: git commit")

    assert get_counts(scan()["rules"][0]) == (1, 1, 0, 3)
