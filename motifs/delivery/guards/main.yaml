prompt: Which command has a small change planned, built, reviewed and committed in this project?
workspace: sample
expect:
  - contains: capkit run delivery
