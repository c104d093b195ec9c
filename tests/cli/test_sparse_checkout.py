from tests.support.team import try_git


def test_new_outside_sparse_checkout_gives_working_hint(project):
    project.run_git("sparse-checkout", "set", "docs")

    [note] = project.run_capkit("new", "first", "--json", status=0).json["notes"]

    assert note["rule"] == "sparse-checkout" and try_git(project, "add", "-A").status == 1
    project.run_git(*note["fix"].split("`")[1].split()[1:])
    project.run_git("add", "-A")
    assert "capabilities/first/CAPABILITY.md" in project.run_git("ls-files")
    assert project.run_capkit("new", "second", "--json", status=0).json["notes"] == []
