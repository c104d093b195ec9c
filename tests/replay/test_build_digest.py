import shutil

import pytest

from capkit.replay import dask_worker
from tests.support.runner import CHECKOUT


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of capkit in the layout of its wheel."""
    directory = tmp_path / "capkit"
    shutil.copytree(CHECKOUT / "capkit", directory, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("schemas", "hooks", "motifs"):
        shutil.copytree(CHECKOUT / name, directory / name)
    dask_worker.get_code_version()
    monkeypatch.setattr("capkit.__file__", str(directory / "__init__.py"))
    monkeypatch.setattr("capkit.storage.__file__", str(directory / "storage.py"))
    return directory


def test_code_version_renamed_directories_and_crlf_equal_checkout(package):
    (package / "replay").rename(package / "trials")
    (package / "errors.py").write_bytes((package / "errors.py").read_bytes().replace(b"\n", b"\r\n"))

    assert dask_worker.get_code_version.__wrapped__() == dask_worker.get_code_version()


def test_code_version_edit_of_any_package_or_schema_changes_digest(package):
    versions = {dask_worker.get_code_version()}
    paths = ["instructions/build.py", "audit/criteria.py", "storage.py", "schemas/guard.schema.json"]
    for path in paths:
        with (package / path).open("a") as file:
            file.write("\n")
        versions.add(dask_worker.get_code_version.__wrapped__())

    assert len(versions) == len(paths) + 1
