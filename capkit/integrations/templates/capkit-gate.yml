<% set cache = "capkit-gate-${{ github.event.pull_request.number || github.sha }}" %>
<% set needs = " --github" %>
# Make the check "capkit gate" required, and protect .github/ with code owners.
# Add no path filter: a required check that is skipped never reports.
name: capkit gate

on:
  pull_request:
    # A change of the base branch is an `edited` event.
    types: [<< pull_request_types | join(", ") >>]
  merge_group:
  push:
    branches: [<< branch >>]

permissions:
  contents: read

# One at a time for a pull request, so that each run continues the trials of the last.
concurrency:
  group: << cache >>

defaults:
  run:
    shell: bash

jobs:
  gate:
    name: capkit gate
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
<% include "prepare.yml" %>

      - name: Judge the merge
<% include "secrets.yml" %>
        run: |
          capkit="$RUNNER_TEMP/capkit/bin/capkit"
          "$capkit" ci load-trials "$RUNNER_TEMP/capkit-trials"
          trap '"$capkit" ci save-trials "$RUNNER_TEMP/capkit-trials"' EXIT
          "$capkit" gate --github --junit "$RUNNER_TEMP/capkit-gate.xml"

<% include "keep.yml" %>

      - uses: actions/upload-artifact@<< actions["upload-artifact"] >>
        if: always()
        with:
          name: capkit-gate-${{ github.run_attempt }}
          path: ${{ runner.temp }}/capkit-gate.xml
          if-no-files-found: ignore
