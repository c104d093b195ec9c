import dataclasses
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.documents.schema import load_schema, parse_document_with_schema
from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import CapkitError
from capkit.git.tree import read_commit_tree, read_staged_tree
from capkit.library.config import Policy, parse_config
from capkit.library.loader import MAX_CAPABILITY_BYTES, read_library
from capkit.storage import get_resource_directory
from tests.support.project import Project

CONTRACT = "capabilities/tests/CAPABILITY.md"
GUARD = "capabilities/tests/guards/main.yaml"
MINIMAL_CONTRACT = "---\ngoal: Run the tests\n---\nRun the tests with `make check`.\n"
FULL_CONTRACT = """---
goal: Release safely
preconditions: {paths: ["src/**"], files: [Makefile], tools: [make], facts: [CI is green]}
inputs: {schema: {type: object, minProperties: 1}, required: [version]}
outputs: {schema: {type: string}, acceptance: [The tag exists]}
side_effects: [Pushes a tag]
permissions: [network]
invariants: [main stays green]
known_failure_modes:
  - The registry is slow
  - {when: The tag exists already, then: abort}
counterexamples: [Hot fixes]
invalidation_triggers:
  - file: Makefile
  - command: make --version
  - model: any
  - expires: 2999-01-31
environment_fingerprint: {python: 3.10}
evidence:
  patterns: [bad-release]
  receipts: [{kind: revert, source: https://example.com/pull/1, note: Wrong tag}]
  cases: [one]
  tests: [tests/test_release.py]
  confidence: .8
expected_cost: {tokens: 900, tools: 3, time: 90s}
owner: release team
dependencies: [a]
specializes: [b]
supersedes: [c]
conflicts_with: [d]
composes_with: [e]
derived_from: [f]
form: procedure
authority: advice
retention: commitment
rationale: Agreed
scope: project
status: verified
mechanism: The tag starts the pipeline
triggers: [cut a release]
load: on-demand
---
Tag it.
"""


def load_library(project):
    return project.snapshot().library


def test_read_library_full_contract_parses_all_fields(git_repository):
    git_repository.write(CONTRACT, FULL_CONTRACT)
    contract = load_library(git_repository).capabilities["tests"].contract
    assert contract["environment_fingerprint"] == {"python": "3.10"}
    assert contract["evidence"]["confidence"] == 0.8
    assert contract["invalidation_triggers"][3] == {"expires": "2999-01-31"}
    assert contract["inputs"]["schema"]["minProperties"] == 1


@pytest.mark.parametrize("scalar", ["8443", "yes", "no", "2027-01-02", "1.10", "null", "0x1F", "010", "1e3", "12:30"])
def test_parse_document_unquoted_guard_value_stays_string(scalar):
    guard = parse_document_with_schema(f"prompt: {scalar}\nexpect:\n  - equals: {scalar}\n", "guard", GUARD).value
    assert guard == {"prompt": scalar, "expect": [{"equals": scalar}]}


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("---\n", "--- \n"),
        lambda text: text.rstrip("\n"),
    ],
)
def test_read_library_bom_crlf_and_whitespace_are_ignored(git_repository, transform):
    git_repository.write(CONTRACT, transform(MINIMAL_CONTRACT))
    capability = load_library(git_repository).capabilities["tests"]
    assert (capability.goal, capability.text.strip()) == ("Run the tests", "Run the tests with `make check`.")


@pytest.mark.parametrize(
    ("path", "content", "rule", "line", "expected_fix"),
    [
        (CONTRACT, "---\ngoal: A\npermisions: []\n---\nB", "unknown-key", 3, 'write "permissions"'),
        (CONTRACT, "---\ngoal: A\nload: allways\n---\nB", "bad-value", 3, 'write "always"'),
        (CONTRACT, "---\ngoal: A\ngoal: B\n---\nB", "duplicate-key", 3, "keep one"),
        (CONTRACT, "---\nowner: A\n---\nB", "missing-key", 2, "add `goal:`"),
        (CONTRACT, "---\ngoal: Tests: run them\n---\nB", "bad-yaml", 2, "quotes"),
        (CONTRACT, "---\ngoal: A\ntriggers:\n  - *.py\n---\nB", "bad-yaml", 4, "quotes"),
        (CONTRACT, "Run the tests.\n", "no-front-matter", 1, "---"),
        (CONTRACT, MINIMAL_CONTRACT.encode("utf-16"), "not-utf-8", 1, "UTF-8"),
        (GUARD, "prompt: A\n", "missing-key", 1, "expect"),
        (GUARD, "prompt: A\nexpect:\n  - contain: B\n", "unknown-key", 3, 'write "contains"'),
        (GUARD, "prompt: A\nexpect:\n  - contains: ''\n", "bad-value", 3, "write text"),
        (GUARD, "prompt: A\nworkspace: ../..\nexpect: [contains: B]\n", "bad-fixture", 2, "fixtures/"),
        (GUARD, "prompt: " + "[" * 500, "too-deep", 1, "flatten"),
        (
            GUARD,
            "".join(f"k{n}: &k{n} [{f'*k{n - 1},' * 9 if n else 'x'}]\n" for n in range(9)),
            "too-large",
            5,
            "reduce",
        ),
        (GUARD.replace("guards", "guard"), "prompt: A\n", "misnamed-guard", 1, "guards/NAME.yaml"),
    ],
)
def test_read_library_invalid_file_reports_path_line_and_fix(git_repository, path, content, rule, line, expected_fix):
    git_repository.write(CONTRACT, MINIMAL_CONTRACT)
    git_repository.write(path, content)
    [finding] = load_library(git_repository).findings
    assert (finding.path, finding.rule, finding.line) == (path, rule, line)
    assert expected_fix in finding.fix


def test_read_library_symlink_and_oversized_directory_are_rejected(git_repository):
    git_repository.write(CONTRACT, MINIMAL_CONTRACT)
    (git_repository.root / "capabilities/tests/secret").symlink_to("/etc/passwd")
    git_repository.write("capabilities/large/CAPABILITY.md", bytes(MAX_CAPABILITY_BYTES + 1))
    assert {finding.rule for finding in load_library(git_repository).findings} == {"link", "too-large"}


def test_read_library_each_tree_source_returns_its_version(git_repository):
    git_repository.write(CONTRACT, MINIMAL_CONTRACT.replace("check", "committed"))
    git_repository.commit()
    git_repository.write(CONTRACT, MINIMAL_CONTRACT.replace("check", "staged"))
    git_repository.run_git("add", "-A")
    git_repository.write(CONTRACT, MINIMAL_CONTRACT.replace("check", "typed"))
    trees = {
        "committed": read_commit_tree(git_repository.repo, "HEAD"),
        "staged": read_staged_tree(git_repository.repo),
    }
    for word, tree in (trees | {"typed": git_repository.snapshot().tree}).items():
        assert word in read_library(tree).capabilities["tests"].text
    assert git_repository.run_git("status", "--porcelain") == f"MM {CONTRACT}"


def test_capability_digest_is_independent_of_clone_settings(git_repository, tmp_path):
    git_repository.write(CONTRACT, MINIMAL_CONTRACT)
    other = Project(tmp_path / "other")
    other.root.mkdir()
    other.run_git("init", "-q", "--object-format=sha256")
    other.run_git("config", "core.autocrlf", "true")
    other.write(".gitignore", "*.pyc\n")
    other.write(CONTRACT, MINIMAL_CONTRACT.replace("\n", "\r\n"))
    other.write("capabilities/tests/cache.pyc", "x")
    digest = load_library(git_repository).capabilities["tests"].digest
    assert load_library(other).capabilities["tests"].digest == digest
    other.write("capabilities/tests/notes.md", "x")
    assert load_library(other).capabilities["tests"].digest != digest


def test_parse_config_newer_format_suggests_upgrade():
    with pytest.raises(CapkitError) as raised:
        parse_config(b"format: 2\nagents: [local]\n")
    assert "newer capkit" in raised.value.findings[0].fix


@pytest.mark.parametrize("file", sorted(get_resource_directory("schemas").glob("*.json")), ids=lambda file: file.name)
def test_bundled_schema_is_valid_json_schema(file):
    jsonschema.Draft202012Validator.check_schema(json.loads(file.read_bytes()))


def test_config_schema_defaults_match_policy():
    properties = load_schema("config")["properties"]["policy"]["properties"]
    defaults = {key: schema["default"] for key, schema in properties.items() if "default" in schema}
    assert defaults == {key: value for key, value in dataclasses.asdict(Policy()).items() if key in defaults}


@given((st.text() | st.text("a \n#:-")).filter(lambda text: text.strip("\ufeff").strip()))
def test_dump_yaml_any_text_round_trips(text):
    guard = {"prompt": text, "expect": [{"contains": text}]}
    assert parse_document_with_schema(dump_yaml(guard), "guard", GUARD).value == guard
