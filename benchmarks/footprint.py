"""Whether init, import, build and eject keep every corpus file's bytes: python benchmarks/footprint.py CORPUS"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# By kind of file, the path in a repository of the file with each number.
PATHS = {
    "agents-md": "p{}/AGENTS.md",
    "agents-md-history": "p{}/CLAUDE.md",
    "claude-rules": ".claude/rules/r{}.md",
    "copilot-instructions": ".github/instructions/r{}.instructions.md",
    "mdc": ".cursor/rules/r{}.mdc",
    "skills": ".claude/skills/s{}/SKILL.md",
    "skills-malformed": ".agents/skills/s{}/SKILL.md",
}
COMMANDS = (("init", "--agent", "claude-code", "--no-hooks"), ("import",), ("build",), ("eject",))


def measure_footprint(root: Path, files: dict[str, bytes]) -> str:
    def run_program(*command: str) -> str:
        return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout

    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    for arguments in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Add the files")):
        run_program("git", *arguments)
    changed: set[str] = set()
    for command in COMMANDS:
        result = json.loads(run_program(sys.executable, "-m", "capkit", *command, "--json"))
        if command == ("import",):
            rule_count, skipped_count = (
                len(result["capabilities"]),
                sum(n["rule"] == "not-imported" for n in result["notes"]),
            )
        changed |= {name for name, content in files.items() if (root / name).read_bytes() != content}
        paths = run_program("git", "ls-files", "-co", "*.md", "*.mdc", "*.capkit-files", ":!capabilities").splitlines()
        changed |= set(paths) - files.keys()
    return f"{len(files)} files, {rule_count} rules, {skipped_count} skipped, {len(changed)} files changed or added"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, ".gitconfig").write_text(
            "[user]\nname = Benchmark\nemail = benchmark@example.com\n[core]\nfsync = none\n"
        )
        os.environ |= {"HOME": scratch, "XDG_CONFIG_HOME": scratch}
        for kind, pattern in PATHS.items():
            sources = [path for path in sorted((corpus / kind).rglob("*.md*")) if path.is_file()]
            contents = {pattern.format(number): path.read_bytes() for number, path in enumerate(sources)}
            print(f"{kind}: {measure_footprint(Path(scratch, kind), contents)}", flush=True)
