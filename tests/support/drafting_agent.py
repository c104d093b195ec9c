"""A `command` agent that answers drafting questions from a script, judges by one text, and otherwise repeats AGENTS.md.

Its one argument is a JSON file that holds `answers`, which maps a phrase of the question to the reply, and
`judge_wants`. Each drafting question is added to the file of the same name that ends in `.asked`.
"""

import json
import sys
from pathlib import Path

script = Path(sys.argv[1])
behaviour = json.loads(script.read_text())
prompt = sys.stdin.read()
if '"other_prompt"' in prompt:
    with script.with_suffix(".asked").open("a") as log:
        log.write(json.dumps(prompt) + "\n")
    reply = next((reply for phrase, reply in behaviour["answers"].items() if phrase in prompt), "No idea.")
    print(reply if isinstance(reply, str) else json.dumps(reply))
elif '"rubric"' in prompt:
    print("pass" if behaviour["judge_wants"] in prompt.rpartition('"answer"')[2] else "fail")
elif "branches" in prompt or not Path("AGENTS.md").exists():
    print("git branch")
else:
    print(Path("AGENTS.md").read_text() or "I do not know.")
