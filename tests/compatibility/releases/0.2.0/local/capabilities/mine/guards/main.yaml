prompt: How?
expect:
  - contains: brief
