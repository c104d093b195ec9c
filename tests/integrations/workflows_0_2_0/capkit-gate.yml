# Make the check "capkit gate" required, and protect .github/ with code owners.
# Add no path filter: a required check that is skipped never reports.
name: capkit gate

on:
  pull_request:
  merge_group:
  push:
    branches: ["main"]

permissions:
  contents: read

# One at a time for a pull request, so that each run continues the trials of the last.
concurrency:
  group: capkit-gate-${{ github.event.pull_request.number || github.sha }}

defaults:
  run:
    shell: bash

jobs:
  gate:
    name: capkit gate
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"

      # Before the checkout, so that no file of the branch has a say in what judges it.
      - name: Install capkit
        env:
          SOURCE: ${{ vars.CAPKIT_SOURCE }}
        run: |
          if [[ ! "$SOURCE" =~ ^git\+[^[:space:]]+@[0-9a-f]{40}$ ]]; then
            echo "::error::Set the repository variable CAPKIT_SOURCE to git+https://HOST/PATH@COMMIT: where capkit's source is, and a full commit id."
            exit 2
          fi
          python -I -m venv "$RUNNER_TEMP/capkit"
          "$RUNNER_TEMP/capkit/bin/pip" install --quiet "git-capkit @ $SOURCE"

      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          persist-credentials: false

      - name: Install the sandbox
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq bubblewrap
          sudo sysctl -q -e -w kernel.apparmor_restrict_unprivileged_userns=0

      - name: Install the agent
        run: |
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs --github > "$RUNNER_TEMP/capkit-needs"
          cd "$RUNNER_TEMP"
          bash -e capkit-needs

      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-gate-${{ github.event.pull_request.number || github.sha }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-gate-${{ github.event.pull_request.number || github.sha }}-

      - name: Judge the merge
        # Only the agent's own key has to exist. A fork's pull request gets none of these.
        env:
          CAPKIT_CACHE_KEY: ${{ secrets.CAPKIT_CACHE_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          CLAUDE_CODE_OAUTH_TOKEN: ${{ secrets.CLAUDE_CODE_OAUTH_TOKEN }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          CODEX_API_KEY: ${{ secrets.CODEX_API_KEY }}
          GEMINI_API_KEY: ${{ secrets.GEMINI_API_KEY }}
        run: |
          capkit="$RUNNER_TEMP/capkit/bin/capkit"
          "$capkit" ci load-trials "$RUNNER_TEMP/capkit-trials"
          trap '"$capkit" ci save-trials "$RUNNER_TEMP/capkit-trials"' EXIT
          "$capkit" gate --github --junit "$RUNNER_TEMP/capkit-gate.xml"

      # Also after a failure, so that a rerun continues these trials and does not draw again.
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: always()
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-gate-${{ github.event.pull_request.number || github.sha }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        if: always()
        with:
          name: capkit-gate-${{ github.run_attempt }}
          path: ${{ runner.temp }}/capkit-gate.xml
          if-no-files-found: ignore
