"""Sample rules, and setups in which a rule fails each admission requirement."""

RULE = "Run the tests with `make check`."
OTHER = "The staging server listens on port 8443."


def no_guard(project, agent):
    project.write_rule("tests", RULE)


def one_sighting(project, agent):
    project.write_rule("tests", RULE, "make check", receipts=1)


def one_source_twice(project, agent):
    receipts = "".join(
        f"    - {{kind: {kind}, source: '{source}', note: Wrong command}}\n"
        for kind, source in (("correction", "https://example.com/pull/7"), ("revert", "example.com/pull/7/"))
    )
    project.write_rule("tests", RULE, "make check", receipts=0, contract=f"evidence:\n  receipts:\n{receipts}")


def no_effect(project, agent):
    agent.behave(knows="make check")
    project.write_rule("tests", RULE, "make check")


def never_passes(project, agent):
    project.write_rule("tests", "Be helpful.", "make check")


def inconclusive(project, agent):
    # Passing two in three against one in three is too close to the margin to call in a dozen trials.
    agent.behave(passes={"text": "make check", "with": [1, 1, 0], "without": [0, 0, 1]})
    project.write_rule("tests", RULE, "make check")


def agent_down(project, agent):
    agent.behave(fails=True)
    project.write_rule("tests", RULE, "make check")


def instructions_ignored(project, agent):
    agent.behave(ignores="")
    project.write_rule("tests", RULE, "make check")


def breaks_counterexample(project, agent):
    project.write_rule("tests", RULE, "make check")
    project.write_guard("tests", "docs", "make", check="not_contains", kind="counterexample")


SHORTFALLS = [
    (no_guard, "no-guard", 1),
    (one_sighting, "too-few-receipts", 1),
    (one_source_twice, "same-source", 1),
    (no_effect, "no-effect", 1),
    (never_passes, "no-effect", 1),
    (inconclusive, "inconclusive", 3),
    (agent_down, "invalid", 3),
    (instructions_ignored, "invalid", 3),
    (breaks_counterexample, "harms", 1),
]


def set_policy(project, **policy):
    config = project.read("capkit.yaml").partition("\npolicy:")[0]
    project.write(
        "capkit.yaml", config + "\npolicy:\n" + "".join(f"  {key}: {value}\n" for key, value in policy.items())
    )
    project.run_capkit("configure", "--reason", "For this test", status=0)
