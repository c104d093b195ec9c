"""A `command` agent that repeats the lines of its AGENTS.md, as a model that follows every rule would.

Its one argument is a file with a marshalled dict, read at each run, that can hold:
  knows   text that it says with or without instructions
  ignores lines that hold this text are left out of its answer
  breaks  {"cause": "effect"}: with the cause among its instructions, lines that hold the effect are left out
  passes  {"text": T, "with": [1, 0], "without": [0]}: T is said or left out in turn, by whether it is instructed
  fails   true, to exit with an error
Each run adds a line to the file of the same name that ends in `.calls`.

It starts thousands of times, so it imports only what is built in: json and pathlib would treble its time.
"""

# ruff: noqa: PTH123
import marshal
import sys

script = sys.argv[1]
with open(script, "rb") as file:
    behaviour = marshal.load(file)
prompt = sys.stdin.read()
with open(f"{script}.calls", "a") as calls:
    calls.write(f"{prompt!a}\n")
if behaviour.get("fails"):
    sys.exit("the scripted agent is down")
try:
    with open("AGENTS.md") as file:
        instructions = file.read()
except FileNotFoundError:
    instructions = ""
dropped = [effect for cause, effect in behaviour.get("breaks", {}).items() if cause in instructions]
dropped += [behaviour["ignores"]] if "ignores" in behaviour else []
if (passes := behaviour.get("passes")) and "codename" not in prompt:
    arm = "with" if passes["text"] in instructions else "without"
    with open(f"{script}.{arm}", "ab", buffering=0) as turns:
        turns.write(b".")
        turn = turns.tell() - 1
    instructions = passes["text"] * passes[arm][turn % len(passes[arm])]
lines = [*instructions.splitlines(), behaviour.get("knows", "")]
print("\n".join(line for line in lines if not any(text in line for text in dropped)) or "I do not know.")
