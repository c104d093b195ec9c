prompt: What must a test of the local model assert?
expect:
  - contains: margin
