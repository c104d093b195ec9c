"""Writing Claude Code sessions from a short notation.

"user: TEXT", "agent: TEXT", "edit", "read: FILE", and "pass:", "fail:" or "refuse:" followed by "COMMAND => OUTPUT".
"pass" and "fail" give the exit status. After "refuse", the output is what the user said.
"""

import json
import uuid

REFUSED = "The user doesn't want to proceed with this tool use. The tool use was rejected."
USAGE = {"input_tokens": 10, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20, "output_tokens": 5}


def build_claude_session(session, steps, cwd="/srv/app"):
    records = []
    for number, step in enumerate(steps):
        name = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{session}/{number}"))
        for role, content in _build_messages(step, name):
            message = {"role": role, "content": content}
            if role == "assistant":
                message |= {"id": f"msg_{name}", "model": "claude-test", "usage": USAGE}
            time = f"2026-03-01T10:{number // 60 % 60:02}:{number % 60:02}Z"
            records.append(
                {"type": role, "uuid": name, "sessionId": session, "cwd": cwd, "timestamp": time, "message": message}
            )
    return records


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def _build_messages(step, name):
    verb, _, rest = step.partition(": ")
    if verb == "user":
        return [("user", rest)]
    if verb == "agent":
        return [("assistant", [{"type": "text", "text": rest}])]
    target, _, output = rest.partition(" => ")
    if verb == "refuse":
        output = f"{REFUSED} To tell you how to proceed, the user said:\n{output}" if output else REFUSED
    elif verb == "fail":
        output = f"Exit code 1\n{output}"
    tool = {"edit": "Edit", "read": "Read"}.get(verb, "Bash")
    arguments = {"command": target} if tool == "Bash" else {"file_path": target or "src/app.py"}
    result = {"type": "tool_result", "tool_use_id": name, "content": output, "is_error": verb in ("fail", "refuse")}
    return [("assistant", [{"type": "tool_use", "id": name, "name": tool, "input": arguments}]), ("user", [result])]
