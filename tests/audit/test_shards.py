import json
import random
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.audit.shards import partition_by_weight
from tests.support.planted import SPEC, admit_all, create_sixty_rules, write_rule
from tests.support.shards import (
    clone_project,
    get_advice,
    list_combine_rules,
    list_results,
    run_later_rounds,
    run_shard_command,
    run_shards_in_clones,
)


@pytest.mark.heavy
def test_combine_sixty_rules_matches_unsharded_advice(project, model):
    create_sixty_rules(project, model)
    unsharded = clone_project(project, "alone").run_capkit("audit", "--json", status=1).json
    files, shard_indexes = [], {}
    for index in (1, 2, 3):
        files.append(run_shard_command(clone_project(project, f"machine {index}"), f"{index}/3"))
        shard_indexes |= {row["capability"]: index for row in run_shard_command.last_output["results"]}

    files = run_later_rounds(project, files, 3)
    combined = project.run_capkit("audit", "--combine", *reversed(files), "--json", status=1).json

    split_pair_count = sum(shard_indexes[f"twin-{n}-a"] != shard_indexes[f"twin-{n}-b"] for n in range(6))
    assert len(shard_indexes) == 60 and split_pair_count >= 3
    assert get_advice(combined) == get_advice(unsharded)
    # Combining runs only the controls, the check of the other guards and the transfer of guards.
    assert combined["runs"] < unsharded["runs"] / 4
    assert all(
        sum(get_advice(combined)[f"twin-{n}-{variant}"][1] == "retire" for variant in "ab") == 1 for n in range(6)
    )


@pytest.mark.parametrize("seed", range(3))
def test_combine_noisy_model_matches_unsharded_evidence(project, model, seed):
    for number, rate in enumerate((0.3, 0.6, 0.7, 0.8, 0.97, 0.99, 1)):
        write_rule(project, f"rule-{number}", f"This teaches k{number}.", f"k{number}")
        model.rates[f"k{number}"] = rate
    admit_all(project)
    answer, prompts = model.answer, Counter()

    def answer_reproducibly(*inputs):
        prompts[inputs] += 1
        model.random = random.Random(f"{seed} {inputs} {prompts[inputs]}")
        return answer(*inputs)

    model.answer = answer_reproducibly
    unsharded = clone_project(project, "alone").run_capkit("audit", "--json").json
    prompts.clear()

    files = run_later_rounds(project, run_shards_in_clones(project, 3), 2)
    combined = project.run_capkit("audit", "--combine", *files, "--json").json

    assert combined["results"] == unsharded["results"]


@pytest.mark.parametrize("count", [1, 7])
def test_combine_first_round_repeats_only_controls(small_library, count):
    unsharded = clone_project(small_library, "alone")
    expected = unsharded.run_capkit("audit", "--json", status=1).json
    first_round_clone = clone_project(small_library, "surveying")
    run_shard_command(first_round_clone, "1/1")
    first_round_runs = run_shard_command.last_output["runs"]

    combined = small_library.run_capkit(
        "audit", "--combine", *run_shards_in_clones(small_library, count), "--json", status=1
    ).json

    assert list_results(combined) == list_results(expected)
    assert 0 < combined["runs"] - (expected["runs"] - first_round_runs) <= 2 * 5


def test_combine_output_applies_and_passes_gate(small_library, tmp_path):
    files = run_shards_in_clones(small_library, 2)
    clone_project(small_library, "last").run_capkit(
        "audit", "--combine", *files, "--output", tmp_path / "audit.json", status=1, message="3 to retire"
    )
    small_library.run_git("switch", "-qc", "audit")
    small_library.run_capkit("audit", "--apply", "--from", tmp_path / "audit.json", status=0)
    assert list(small_library.get_states().values()).count("retired") == 3
    small_library.run_capkit("gate", "--base", "main", status=0)


def test_combine_shard_trials_replace_local_trials(small_library, model):
    small_library.run_capkit("audit", status=1, message="3 to retire")
    model.rates["dead"] = 0
    files = run_shards_in_clones(small_library, 2)
    first, again = (small_library.run_capkit("audit", "--combine", *files, "--json", status=1).json for _ in range(2))
    assert get_advice(first)["dead"][:2] == ("helps", "keep")
    assert again["results"] == first["results"] and again["runs"] <= 2 * 5


def test_combine_fresh_shard_counts_earlier_attempt(small_library):
    machine = clone_project(small_library, "machine")
    run_shard_command(machine, "1/1")
    rows = small_library.run_capkit("audit", "--combine", run_shard_command(machine, "1/1", "--fresh"), "--json").json[
        "results"
    ]
    assert next(row for row in rows if row["capability"] == "useful")["evidence"][0]["earlier_attempts"] == 1


def test_combine_other_model_trials_are_rerun(small_library, model):
    files = run_shards_in_clones(small_library, 2)
    model.name, model.rates["dead"] = "model-2", 0
    assert get_advice(small_library.run_capkit("audit", "--combine", *files, "--json").json)["dead"][:2] == (
        "helps",
        "keep",
    )


def test_shard_file_omits_answers(small_library, model):
    answer = model.answer
    model.answer = lambda *prompts: answer(*prompts) + " private words"
    assert "private" not in run_shard_command(small_library, "1/1").read_text()


def test_combine_missing_or_duplicate_shard_is_undecided(small_library, model, tmp_path):
    first, second = run_shards_in_clones(small_library, 2)
    assert list_combine_rules(small_library, model, first) == {"shard-missing"}
    assert list_combine_rules(small_library, model, first, tmp_path / "shard-*.json") == {"shard-missing"}
    assert list_combine_rules(small_library, model, first, second, shutil.copy(second, tmp_path / "copy.json")) == {
        "shard-twice"
    }
    assert list_combine_rules(small_library, model, first, first) == {"shard-twice", "shard-missing"}
    assert list_combine_rules(
        small_library, model, first, run_shard_command(clone_project(small_library, "third"), "2/3")
    ) == {"shard-mismatch", "shard-missing"}
    assert small_library.run_capkit("trials", "--json").json["trials"] == []
    small_library.run_capkit("audit", "--apply", "--from", first, status=2, rule="missing-key")


@pytest.mark.parametrize("change", ["commit", "config", "library", "agent", "capkit"])
def test_combine_mismatched_shard_is_undecided(small_library, model, monkeypatch, change):
    first, other = (
        run_shard_command(clone_project(small_library, "first"), "1/2"),
        clone_project(small_library, "other"),
    )
    with monkeypatch.context() as patch:
        if change == "commit":
            other.commit("Later")
        elif change == "config":
            other.write("capkit.yaml", f"format: 1\nagents: [{SPEC}]\npolicy: {{trials: 40}}\n")
        elif change == "library":
            other.write_rule("useful", "This now teaches use.")
        elif change == "agent":
            patch.setattr(model, "get_identity", lambda: "another endpoint")
        else:
            patch.setattr("capkit.audit.session.get_code_version", lambda: "0.0.1")
        second = run_shard_command(other, "2/2")
    assert list_combine_rules(small_library, model, first, second) == {"shard-mismatch"}


@pytest.mark.parametrize("failure", ["down", "deaf", "cap"])
def test_combine_unfinished_shard_is_undecided(small_library, model, monkeypatch, failure):
    first, other = (
        run_shard_command(clone_project(small_library, "first"), "1/2"),
        clone_project(small_library, "other"),
    )
    with monkeypatch.context() as patch:
        patch.setattr(model, failure, True, raising=False)
        second = run_shard_command(other, "2/2", *(["--max-runs", 9] if failure == "cap" else []), status=3)
    assert list_combine_rules(small_library, model, first, second) == {"shard-unfinished"}
    small_library.run_capkit(
        "audit", "--combine", first, run_shard_command(other, "2/2"), status=1, message="3 to retire"
    )


def test_combine_rejects_corrupt_but_not_reformatted_shard(small_library, model):
    file = run_shard_command(clone_project(small_library, "machine"), "1/1")
    content = file.read_bytes()
    flipped, nested = content.replace(b"helps", b"harms", 1), b'{"shard":' + b"[" * 100_000
    for damaged in (b"", b"{}", b"\xff\xfe", content[: len(content) // 2], flipped, nested):
        file.write_bytes(damaged)
        assert list_combine_rules(small_library, model, file) == {"shard-damaged"}
    file.write_bytes(json.dumps(json.loads(content), indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    small_library.run_capkit("audit", "--combine", file, status=1, message="3 to retire")


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"--shard {shard_name} --output s.json" for shard_name in ("0/2", "3/2", "1", "1/0", "1/257", "a/b")),
        "--shard 1/2",
        "--shard 1/2 --output s.md",
        "--shard 1/2 --output s.json --apply",
        "--shard 1/2 --output s.json useful",
        "--shard 1/1 --output s.json --after",
        "--after s.json",
        "--share-caps",
        "--combine",
        "--combine s.json --offline",
    ],
)
def test_shard_invalid_options_print_usage(git_repository, model, arguments):
    assert "Usage:" in git_repository.run_capkit("audit", *arguments.split(), status=2).output


@given(st.lists(st.integers(1, 9), max_size=40), st.integers(1, 8), st.randoms())
def test_partition_by_weight_is_balanced_and_deterministic(weights, count, shuffler):
    weights_by_key = {(f"task-{number}",): weight for number, weight in enumerate(weights)}
    partitions = partition_by_weight(weights_by_key, count)
    loads = [sum(weights_by_key[key] for key in share) for share in partitions]
    assert sorted([*share for share in partitions]) == sorted(weights_by_key)
    assert max(loads) - min(loads) <= max(weights, default=0)
    assert partition_by_weight(dict(shuffler.sample(list(weights_by_key.items()), len(weights))), count) == partitions
