prompt: An invoice does not match its order. Which command does this project use for that?
workspace: sample
expect:
  - contains: capkit run invoice-mismatch
