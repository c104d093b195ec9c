"""Parse and validate the YAML and JSON documents that `schemas/` defines."""
