"""Run one attempt of a task on a model API, a coding agent or a command."""
