prompt: In which files does Git hide a user's edits?
expect:
  - contains: skip-worktree
