"""`mine` on one long session, made of copies of a real one, each with response ids of its own."""

from pathlib import Path

from benchmarks.speed.projects import create_project
from benchmarks.speed.stopwatch import CAPKIT, print_header, print_row, time_program


def run_benchmark(corpus: Path) -> None:
    root = create_project(Path.home() / "mined")
    samples = sorted((corpus / "transcripts-claude-code").rglob("*.jsonl"), key=lambda file: -file.stat().st_size)
    print_header("Session", "MB read", "MB/s", "Peak MB")
    for title, sample in (("The corpus's largest", samples[0]), ("The next largest", samples[1])):
        for megabytes in (100, 400):
            transcript = _write_long_transcript(sample.read_bytes(), megabytes)
            timing = time_program(root, CAPKIT, "mine", transcript, runs=1)
            rate = transcript.stat().st_size / 10**6 / timing.wall
            print_row(title, megabytes, f"{rate:.0f}", f"{timing.megabytes:.0f}")


def _write_long_transcript(sample: bytes, megabytes: int) -> Path:
    transcript = Path.home() / "long.jsonl"
    with transcript.open("wb") as file:
        for copy in range(megabytes * 10**6 // len(sample)):
            file.write(sample.replace(b'"msg_', b'"msg_%d' % copy).replace(b'"toolu_', b'"toolu_%d' % copy))
    return transcript
