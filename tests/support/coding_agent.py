"""A `command` agent that edits a file and writes a transcript, as a model that reads AGENTS.md would.

Its one argument is a JSON file that holds:
  habits  [phrase, action with that phrase in AGENTS.md, action without it]. An action is a command, which is only
          reported, or [path, line], which is appended, or null
  checks  maps a phrase of a rule to the check that it drafts for that rule
"""

import json
import os
import sys
from pathlib import Path

script, prompt = json.loads(Path(sys.argv[1]).read_text()), sys.stdin.read()
if prompt.startswith("You convert the rules"):
    rules = json.loads(prompt[prompt.index("\n{\n") :])
    drafts = {
        name: next((check for phrase, check in script["checks"].items() if phrase in rule["text"]), None)
        for name, rule in rules.items()
    }
    print(json.dumps(drafts))
    sys.exit()
instructions = Path("AGENTS.md").read_text() if Path("AGENTS.md").exists() else ""
actions = [obeying if phrase in instructions else default for phrase, obeying, default in script["habits"]]
actions += ["git commit -m Work"] if "commit" in prompt.lower() else []
records = [{"type": "user", "uuid": "0", "sessionId": "s", "message": {"role": "user", "content": prompt}}]
for index, action in enumerate(filter(None, actions), 1):
    if isinstance(action, list):
        Path(action[0]).parent.mkdir(parents=True, exist_ok=True)
        with Path(action[0]).open("a") as file:
            file.write(f"{action[1]}\n")
        continue
    call = {"type": "tool_use", "id": str(index), "name": "Bash", "input": {"command": action}}
    result = {"type": "tool_result", "tool_use_id": str(index), "content": ""}
    records += [
        {"type": role, "uuid": f"{role}{index}", "sessionId": "s", "message": {"role": role, "content": [content]}}
        for role, content in (("assistant", call), ("user", result))
    ]
Path(os.environ["CAPKIT_TRANSCRIPT"]).write_text("".join(f"{json.dumps(record)}\n" for record in records))
print(instructions or "Done.")
