"""Run an audit's shards, each in a separate clone."""

from tests.support.project import Project


def clone_project(project, name):
    project.run_git("clone", "-q", ".", project.root.parent / name)
    return Project(project.root.parent / name)


def run_shard_command(project, shard_name, *arguments, status=0, rule=None):
    file = project.root.parent / f"{project.root.name} {shard_name.replace('/', ' of ')}.json"
    command = ("audit", "--shard", shard_name, "--output", file, "--json", *arguments)
    run_shard_command.last_output = project.run_capkit(*command, status=status, rule=rule).json
    return file


def run_shards_in_clones(project, count):
    return [
        run_shard_command(clone_project(project, f"machine {index}"), f"{index}/{count}")
        for index in range(1, count + 1)
    ]


def run_later_rounds(project, files, count):
    """Returns the files of all three rounds."""
    files = [*files, run_shard_command(clone_project(project, "removing"), "1/1", "--after", *files)]
    machines = {index: clone_project(project, f"confirming {index}") for index in range(1, count + 1)}
    return [
        *files,
        *(run_shard_command(machine, f"{index}/{count}", "--after", *files) for index, machine in machines.items()),
    ]


def get_advice(document):
    return {row["capability"]: (row["verdict"], row["action"], row["heirs"]) for row in document["results"]}


def list_results(document):
    """Return the rows of `document` without `earlier_attempts`, which counts what one machine's trial store holds."""
    return [
        row | {"evidence": [record | {"earlier_attempts": 0} for record in row["evidence"]]}
        for row in document["results"]
    ]


def list_combine_rules(project, model, *files):
    """Run `audit --combine --apply`, assert that it changes nothing, and return the rule ids that it reports."""
    before = model.calls, project.run_git("rev-parse", "HEAD"), project.run_git("status", "--porcelain")
    rules = project.run_capkit("audit", "--combine", *files, "--apply", "--json", status=3).rules
    assert (model.calls, project.run_git("rev-parse", "HEAD"), project.run_git("status", "--porcelain")) == before
    return rules
