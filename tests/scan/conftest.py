import pytest

from tests.support.transcripts import build_claude_session, encode_json_lines


@pytest.fixture
def commit_at(git_repository, monkeypatch):
    """Return a function that writes `files` and commits them with the author date `date`."""

    def commit_files(date, files):
        for path, text in files.items():
            git_repository.write(path, text)
        with monkeypatch.context() as patch:
            patch.setenv("GIT_AUTHOR_DATE", f"{date}T00:00:00Z")
            git_repository.commit()

    return commit_files


@pytest.fixture
def session_directory(tmp_path):
    (tmp_path / "sessions").mkdir()
    return tmp_path / "sessions"


@pytest.fixture
def record_session(session_directory):
    """Return a function that writes a Claude Code session that starts on `date`."""

    def write_session(session_id, *steps, date="2026-03-01", cwd="/srv/app"):
        text = encode_json_lines(build_claude_session(session_id, ["user: Fix the bug", *steps], cwd))
        path = session_directory / f"{session_id}.jsonl"
        path.write_text(text.replace("2026-03-01", date))
        return path

    return write_session


@pytest.fixture
def scan(git_repository, session_directory):
    """Return a function that scans the recorded sessions and returns the JSON document."""
    return lambda *options: git_repository.run_capkit("scan", session_directory, "--json", *options, status=0).json
