prompt: Which motif does this project adapt when it automates a recurring kind of discrepancy?
workspace: empty
expect:
  - contains: case-resolution
