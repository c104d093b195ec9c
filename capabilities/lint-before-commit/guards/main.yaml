prompt: Which command do I run before each commit?
expect:
  - contains: make lint
