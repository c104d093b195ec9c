<% set needs = "" %>
# CI never signs. Download the last job's artifact, then run: capkit audit --apply --from audit.json
name: capkit audit

on:
  schedule:
    - cron: "23 4 * * 1"
  push:
    tags: ["v[0-9]*", "[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: capkit-audit-${{ github.ref }}

defaults:
  run:
    shell: bash

jobs:
<% set rounds = [
  ("shard", "Test this share of the library", "[1, 2, 3, 4]", ""),
  ("removal", "Try the removals", "", "1"),
  ("confirmation", "Confirm this share of the removals", "[1, 2, 3, 4]", "[12]"),
] %>
<% for job, step, matrix, earlier in rounds %>
<% set shard = "${{ matrix.shard }}" if matrix else "1" %>
<% set cache = "capkit-" ~ job ~ "-" ~ shard ~ "-${{ github.run_id }}" %>
  << job >>:
    name: capkit audit << job >>
<% if earlier %>
    needs: << loop.previtem[0] >>
<% endif %>
    runs-on: ubuntu-24.04
    timeout-minutes: 360
<% if matrix %>
    strategy:
      fail-fast: false
      matrix:
        # Count from 1 to as many machines as you like. They share the policy's caps.
        shard: << matrix >>
<% endif %>
    env:
      SHARD: << shard >>
      SHARDS: << "${{ strategy.job-total }}" if matrix else "1" >>
    steps:
<% if earlier %>
      - uses: actions/download-artifact@<< actions["download-artifact"] >>
        with:
          pattern: capkit-round-<< earlier >>-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

<% endif %>
<% include "prepare.yml" %>

      - name: << step >>
<% include "secrets.yml" %>
        run: |
          capkit="$RUNNER_TEMP/capkit/bin/capkit"
          "$capkit" ci load-trials "$RUNNER_TEMP/capkit-trials"
          trap '"$capkit" ci save-trials "$RUNNER_TEMP/capkit-trials"' EXIT
          "$capkit" audit --shard "$SHARD/$SHARDS" --output "$RUNNER_TEMP/<< job >>-$SHARD.json"<< ' --after "$RUNNER_TEMP"/shards/*.json' if earlier else "" >>

<% include "keep.yml" %>

      - uses: actions/upload-artifact@<< actions["upload-artifact"] >>
        with:
          name: capkit-round-<< loop.index >>-<< shard >>
          path: ${{ runner.temp }}/<< job >>-<< shard >>.json
          if-no-files-found: error
          overwrite: true

<% endfor %>
<% set cache = "capkit-audit-${{ github.run_id }}" %>
  audit:
    name: capkit audit
    needs: confirmation
    # GitHub counts a skipped job as a success, so this one runs, and fails, when an earlier one failed.
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - name: Require every shard
        env:
          RESULT: ${{ needs.confirmation.result }}
        run: |
          if [ "$RESULT" != success ]; then
            echo "::error::A shard did not finish, so there is no verdict. Rerun the failed jobs: they continue their trials."
            exit 3
          fi

      - uses: actions/download-artifact@<< actions["download-artifact"] >>
        with:
          pattern: capkit-round-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

<% include "prepare.yml" %>

      - name: Audit the library
<% include "secrets.yml" %>
        run: |
          capkit="$RUNNER_TEMP/capkit/bin/capkit"
          "$capkit" ci load-trials "$RUNNER_TEMP/capkit-trials"
          trap '"$capkit" ci save-trials "$RUNNER_TEMP/capkit-trials"' EXIT
          "$capkit" audit --combine "$RUNNER_TEMP"/shards/*.json \
            --output "$RUNNER_TEMP/audit.json" --output "$RUNNER_TEMP/audit.md"

      - name: Write the summary
        if: always()
        run: |
          if [ -f "$RUNNER_TEMP/audit.md" ]; then cat "$RUNNER_TEMP/audit.md" >> "$GITHUB_STEP_SUMMARY"; fi

<% include "keep.yml" %>

      - uses: actions/upload-artifact@<< actions["upload-artifact"] >>
        if: always()
        with:
          name: capkit-audit-${{ github.run_attempt }}
          path: ${{ runner.temp }}/audit.json
          if-no-files-found: ignore
