"""A pattern mined from two transcripts, and a scripted model that drafts it."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from tests.support.inbox import mine_session

NARROW = {
    "text": "Install packages with `pnpm add`, not `npm install`.",
    "prompt": "Which command installs the package lodash?",
    "contains": "pnpm add",
    "other_prompt": "Which command lists the Git branches?",
}
GENERAL = NARROW | {
    "text": "This project uses pnpm: `pnpm add` installs.",
    "mechanism": "npm writes a second lock file",
}


class DraftingAgent:
    def __init__(self, script):
        self.script = script
        self.answer(narrowest=NARROW, general=GENERAL)
        program = Path(__file__).with_name("drafting_agent.py")
        self.spec = "command:" + shlex.join([sys.executable, "-IS", str(program), str(script)])

    def answer(self, **answers):
        self.script.write_text(json.dumps({"answers": answers, "judge_wants": "pnpm add"}))

    @property
    def prompts(self):
        log = self.script.with_suffix(".asked")
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def mine_two_corrections(project):
    """Create the pattern use-pnpm with two episodes, and delete the transcripts."""
    for session, package, correction in (
        ("one", "lodash", "No, use pnpm add here, not npm install."),
        ("two", "zod", "Don't use npm install, we use pnpm add."),
    ):
        steps = (
            f"user: Install the package {package}.",
            f"pass: npm install {package} => added",
            f"user: {correction}",
        )
        mine_session(project, session, *steps)
    drafts = [draft["id"] for draft in project.run_capkit("inbox", "--json", status=0).json["drafts"]]
    project.run_capkit("inbox", "accept", *drafts, "--pattern", "use-pnpm", status=0)
    shutil.rmtree(project.root / "logs")
