"""Select the capabilities that apply to a task. This package runs no command and calls no model."""
