# Neither is filtered by file name: a commit that only deletes a ledger entry would slip past a filter.
- id: capkit
  name: capkit
  description: Check the staged capabilities, ledger and instruction files. Runs no model and no guard.
  entry: capkit hook pre-commit
  language: python
  stages: [pre-commit, pre-merge-commit]
  always_run: true
  pass_filenames: false
  minimum_pre_commit_version: 3.2.0

- id: capkit-push
  name: capkit gate
  description: Put what is pushed through the gate, replay included.
  entry: capkit hook pre-push --from-pre-commit
  language: python
  stages: [pre-push]
  always_run: true
  pass_filenames: false
  minimum_pre_commit_version: 3.2.0
