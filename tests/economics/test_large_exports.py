import subprocess
import sys

import pytest

from capkit.economics.telemetry import read_occurrences

ROW_COUNTS = (20_000, 40_000)
# A process inherits its parent's peak memory, so a small one starts the command.
_PRINT_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "capkit", "record", "tasks.csv"], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@pytest.mark.parametrize(
    ("header", "row_template"),
    [("family,direct,labour\n", "deploy,{index}.5,2\n"), ("", '{{"family": "deploy", "direct": 1, "id": {index}}}\n')],
    ids=["csv", "json"],
)
def test_record_memory_per_row_is_bounded(project, header, row_template):
    peak_bytes = []
    for row_count in ROW_COUNTS:
        project.write("tasks.csv", header + "".join(row_template.format(index=index) for index in range(row_count)))
        peak_bytes.append(int(subprocess.check_output([sys.executable, "-c", _PRINT_PEAK_MEMORY], cwd=project.root)))

    assert (peak_bytes[1] - peak_bytes[0]) / (ROW_COUNTS[1] - ROW_COUNTS[0]) < 400


def test_record_last_row_invalid_stores_nothing(project):
    project.write("tasks.csv", "family,direct\n" + "deploy,1\n" * 100 + "deploy,many\n")

    project.run_capkit("record", "tasks.csv", status=2, rule="bad-value")

    project.write("tasks.csv", "family,direct\n" + "deploy,1\n" * 100)
    assert project.run_capkit("record", "tasks.csv", "--json", status=0).json["known"] == 0


def test_record_decimal_mark_in_later_batch_applies_to_all_rows(project, monkeypatch):
    monkeypatch.setattr("capkit.economics.csv_import._BATCH_ROWS", 1)
    project.write("tasks.csv", "family;direct\ndeploy;1.234\ndeploy;2,5\n")

    project.run_capkit("record", "tasks.csv", status=0)

    assert [occurrence.direct for occurrence in read_occurrences(project.repo)] == [1234, 2.5]
