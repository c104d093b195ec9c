"""A pytest plugin that reports a skipped test or module as a failure. `.ci/run` loads it with `-p`."""

import pytest

# The corpus holds third-party files, so no clone has it. The same tests also run on fixtures in this repository.
ALLOWED_SKIP_REASONS = frozenset(
    {
        "the corpus of real files is not beside this checkout",
        # Ubuntu 24.04 has bubblewrap 0.9, and a container's /tmp is often an overlay itself.
        "bubblewrap cannot mount an overlay here",
    }
)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return reject_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return reject_skip((yield))


def reject_skip(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        path, line_number, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if reason not in ALLOWED_SKIP_REASONS:
            report.outcome = "failed"
            report.longrepr = f"{path}:{line_number}: skip reason {reason!r} is not in ALLOWED_SKIP_REASONS"
    return report
