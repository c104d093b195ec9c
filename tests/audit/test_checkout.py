import pytest

from tests.support.planted import admit_all, write_rule


@pytest.mark.parametrize("source", ["AGENTS.md", "capabilities"])
def test_audit_agent_reading_checkout_retires_nothing(git_repository, source):
    agent = f"command:cat AGENTS.md; grep -qrs teaches AGENTS.md '{git_repository.root / source}' && echo done; true"
    git_repository.run_capkit("init", "--agent", agent, "--no-hooks", status=0)
    write_rule(git_repository, "useful", "This teaches t.", "t")
    admit_all(git_repository)

    [row] = git_repository.run_capkit("audit", "--json").json["results"]

    assert (row["verdict"], row["action"]) == ("helps", "keep")
