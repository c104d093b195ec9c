"""The public names of `capkit.api`. Additional names are allowed."""

import inspect

import pytest

from capkit import api

PARAMETERS = {
    "__init__": ["folder", "telemetry"],
    "route": ["task", "paths", "allow", "budget"],
    "explain": ["task", "paths", "allow", "budget"],
    "read": ["name", "allow"],
    "queue_observation": ["note", "kind", "source"],
    "record_outcome": ["choice_id", "success", "family", "interventions", "seconds", "tokens", "dollars"],
}
ATTRIBUTES = {
    "Choice": ["id", "selected", "ambiguous", "withheld", "conditions", "text"],
    "Reading": ["id", "goal", "text", "dependencies", "contract"],
    "Explanation": ["id", "selected", "score", "words", "triggers", "reason"],
    "CapkitError": ["findings", "status"],
}
FINDING_ATTRIBUTES = ["path", "line", "rule", "problem", "fix", "level"]


def test_api_exports_keep_names():
    assert set(api.__all__) >= {"Capkit", *ATTRIBUTES}


@pytest.mark.parametrize(("method", "expected"), PARAMETERS.items())
def test_api_method_keeps_parameters(method, expected):
    parameters = inspect.signature(getattr(api.Capkit, method)).parameters

    assert [name for name in parameters if name in expected] == expected


def test_api_results_keep_attributes(project):
    project.admit_rule("tests", "Run the tests with `make check`.", "make check")
    client = api.Capkit(folder=project.root, telemetry=False)
    with pytest.raises(api.CapkitError) as raised:
        client.read("absent")
    results = [client.route("run the tests"), client.read("tests"), client.explain("run the tests")[0], raised.value]

    for result, (class_name, attributes) in zip(results, ATTRIBUTES.items(), strict=True):
        assert isinstance(result, getattr(api, class_name))
        assert [name for name in attributes if not hasattr(result, name)] == []
    assert [name for name in FINDING_ATTRIBUTES if not hasattr(raised.value.findings[0], name)] == []
