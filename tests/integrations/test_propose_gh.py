"""The arguments that `propose` passes to gh."""

import os

import pytest

from capkit.integrations.pull_request import find_hosted_repository, merge_description
from tests.support.rules import RULE
from tests.support.team import write_script

# Keeps one pull request's description in $0.body.
GH_SCRIPT = """\
url=https://example.com/team/project/pull/1
echo "$*" >> "$0.log"
for last_argument; do :; done
case $2 in
create) [ ! -e "$0.body" ] || { printf 'a pull request already exists:\\n%s\\n' $url >&2; exit 1; }
    cp "$last_argument" "$0.body"; echo $url ;;
view) cat "$0.body" ;;
edit) cat > "$0.body" ;;
esac"""


def test_propose_second_run_updates_description_in_selected_repository(project, remote, tmp_path, monkeypatch):
    gh, url = tmp_path / "bin/gh", "https://example.com/team/project.git"
    write_script(gh, GH_SCRIPT)
    monkeypatch.setenv("PATH", f"{gh.parent}{os.pathsep}{os.environ['PATH']}")
    project.run_git("remote", "set-url", "origin", url)
    project.run_git("config", f"url.{remote.root}.insteadOf", url)
    project.write_rule("tests", RULE, "make check")
    project.run_capkit("propose", "tests", "--no-replay", status=0)
    with gh.with_suffix(".body").open("a") as description:
        description.write("\nCloses the flaky test ticket.\n")
    project.write_rule("tests", RULE, "make check", receipts=3)

    project.run_capkit("propose", "tests", "--no-replay", status=0)

    body = gh.with_suffix(".body").read_text()
    assert "review tests 2" in body and body.count("review tests 0") == 1 and "Closes the flaky test ticket." in body
    assert gh.with_suffix(".log").read_text().count("--repo example.com/team/project ") == 2


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://user:password@example.com/team/my.project.git/", "example.com/team/my.project"),
        ("git@example.com:team/project.git", "example.com/team/project"),
        ("ssh://git@ssh.github.com:443/team/project", "github.com/team/project"),
        ("/srv/team/project.git", None),
    ],
)
def test_find_hosted_repository_url_returns_name_without_credentials(git_repository, url, expected):
    git_repository.run_git("remote", "add", "origin", url)

    assert find_hosted_repository(git_repository.repo, "origin") == expected


def test_merge_description_edited_generated_text_is_kept():
    merged = merge_description("Two receipts, and my remark.", "Two receipts.", "Three receipts.")

    assert merged.startswith("Three receipts.") and "Two receipts, and my remark." in merged
