from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from capkit.economics.telemetry import Occurrence, log_occurrences, read_occurrences
from tests.support.api_stub import ApiStub
from tests.support.inbox import mine_session, run_mine
from tests.support.rules import set_policy

HEADER = "family,baseline,direct,labour,maintenance,recovery,interventions,error,seconds,ambiguity\n"


def build_rows(family, errors):
    return "".join(f"{family},100,{60 - 6 * n},5,1,0,{8 - n},{error},{90 - n},1\n" for n, error in enumerate(errors))


def record_csv(project, text, status=0):
    return project.run_capkit("record", "-", "--json", stdin=text, status=status)


def get_families(project):
    return {row["family"]: row for row in project.run_capkit("report", "--json", status=0).json["families"]}


def test_report_falling_costs_compound_unless_errors_rise(project):
    project.write("tasks.csv", HEADER + build_rows("steady", [0] * 8) + build_rows("sloppy", [0, 0, 0, 0, 0, 1, 1, 1]))
    project.run_capkit("record", "tasks.csv", status=0)

    result = get_families(project)

    # Direct costs add up to 312, and labour and maintenance to 48, against 800.
    assert [result[name]["lcr"] for name in ("steady", "sloppy")] == [0.55, 0.55]
    assert (result["steady"]["compounding"], result["sloppy"]["compounding"]) == (True, False)
    assert result["sloppy"]["failed"] == ["errors"]
    assert "not compounding (errors)" in project.run_capkit("report", status=0).stdout
    assert project.run_git("status", "--porcelain") == "?? tasks.csv"


def test_record_extended_export_adds_only_new_rows(project):
    def count_added_rows(*costs):
        return record_csv(project, "family,direct\n" + "".join(f"a,{cost}\n" for cost in costs)).json["recorded"]

    assert count_added_rows(9, 5, 5) == 3
    assert count_added_rows("9.00", 5, 5) == 0
    assert count_added_rows(9, 5, 5, 5, 4) == 2
    assert count_added_rows(4, 5, 5, 5, 9) == 0
    # Another week's file, which shares one row by chance.
    assert count_added_rows(4, 3, 2, 1) == 4
    assert count_added_rows(9, 5, 5, 5, 4, 4, 3, 2, 1, 1) == 1
    assert [result.direct for result in read_occurrences(project.repo)] == [9, 5, 5, 5, 4, 4, 3, 2, 1, 1]


def test_record_deduplicates_by_id_and_time(project):
    record_csv(project, "family,direct,id\na,1,x\nb,2,x\n")
    record_csv(project, "family,direct,id\na,7,x\n")
    record_csv(project, "family,direct,time\nc,3,2026-01-01\nc,3,2026-01-02\n")
    record_csv(project, "family,direct,time\nc,3,2026-01-02\nc,3,2026-01-03\n")

    assert [result.direct for result in read_occurrences(project.repo)] == [7, 2, 3, 3, 3]
    assert project.run_capkit("record", "--forget", "C", "--json", status=0).json["removed"] == 3


def test_mine_twice_logs_one_occurrence(git_repository):
    steps = ("user: Add a package", "fail: npm install x => no", "user: No, use pnpm here.")
    mine_session(git_repository, "s", *steps[:2])
    run_mine(git_repository, "logs/s.jsonl", "--family", "packages")
    mined = mine_session(git_repository, "s", *steps)

    (result,) = read_occurrences(git_repository.repo)

    assert (result.family, result.interventions, result.error, result.seconds) == ("packages", 1, 1, 2)
    assert (result.tokens, result.dollars) == (sum(mined["usage"].values()), None)


def test_record_invalid_file_stores_nothing(project):
    finding = record_csv(project, "family,direct\na,1\na,lots\n", status=2).json["findings"][0]

    assert (finding["line"], "lots" in finding["problem"]) == (3, True)
    assert get_families(project) == {}


def test_record_corrupt_store_is_not_modified(project):
    project.write(".git/capkit/telemetry.sqlite", "not a database, " * 100)

    assert record_csv(project, "family,direct\na,1\n", status=2).rules == {"telemetry-store"}
    assert project.read(".git/capkit/telemetry.sqlite").startswith("not a database")


def test_telemetry_concurrent_writers_keep_all_rows(git_repository):
    repo = git_repository.repo
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: log_occurrences(repo, [Occurrence("a", "mcp", seconds=0.1)]), range(40)))

    assert [result.seconds for result in read_occurrences(repo)] == [Decimal("0.1")] * 40


def test_summaries_reach_clone_without_rows(project, tmp_path):
    record_csv(project, HEADER + build_rows("mail to maintainer@example.com", [0] * 4))
    project.run_capkit("record", "--share", status=0)
    record_csv(project, HEADER + build_rows("mail to maintainer@example.com", [0] * 8))
    project.run_capkit("record", "--share", status=0)
    assert project.run_capkit("record", "--share", "--json", status=0).json["shared"] == []
    project.run_capkit("verify", status=0)
    assert "8 occurrences, cost 360 USD against 800" in project.run_git("log", "-1")
    project.run_git("clone", "-q", ".", tmp_path / "clone")

    report = type(project)(tmp_path / "clone").run_capkit("report", "--json", status=0).json

    assert report["families"] == []
    (total,) = report["team"]
    assert (total["family"], total["occurrences"], total["lcr"], total["people"]) == ("mail to [email]", 8, 0.55, 1)


def test_report_replay_runs_count_once(project, agent):
    set_policy(project, rates={"run": 0.5})
    project.admit_rule("tests", "Run make check.", "make check")
    header = "family,baseline,direct,labour,maintenance,recovery,capability\n"
    record_csv(project, header + "a,100,10,0,0,0,tests\nb,100,10,0,0,0,tests\n")

    report = project.run_capkit("report", "--json", status=0).json

    upkeep = agent.calls * 0.5
    assert [row["cost"] for row in report["families"]] == [10 + upkeep / 2] * 2
    assert report["capabilities"][0]["yield"] == pytest.approx(180 / upkeep)


def test_report_baseline_uses_stored_without_arm(git_repository, monkeypatch):
    with ApiStub(reply=lambda request: request.system) as stub:
        stub.set_environment(monkeypatch)
        git_repository.run_capkit("init", "--agent", "openai:stub", "--no-hooks", status=0)
        set_policy(git_repository, rates={"million_tokens": 0, "error": 30})
        git_repository.admit_rule("tests", "Run make check.", "make check")
    log_occurrences(
        git_repository.repo, [Occurrence("a", "mcp", capabilities=("tests",), tokens=5, interventions=0, error=0)]
    )

    result = get_families(git_repository)["a"]

    # Tokens are free here, and every trial without the rule failed.
    assert (result["baseline_source"], result["baseline"], result["cost"]) == ("without-arm", 30, 0)
