# After changing a value here, sign the change: capkit configure --reason "..."
format: 1

# Whose replays admit and retire: claude-code, codex, gemini, anthropic:MODEL, openai:MODEL,
# command:COMMAND LINE, or local (a small model, for trying capkit).
agents:
  - local

# What `capkit build` writes: agents-md, claude-code, cursor, copilot, gemini, skills.
targets:
  - agents-md
