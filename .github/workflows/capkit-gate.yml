# Make the check "capkit gate" required, and protect .github/ with code owners.
# Add no path filter: a required check that is skipped never reports.
name: capkit gate

on:
  pull_request:
    # A change of the base branch is an `edited` event.
    types: [opened, synchronize, reopened, edited]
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
      - uses: actions/setup-node@949feb2413d6458794dcd2491c4babbbce0c15c1 # v7.1.0
        with:
          node-version: "26"
          package-manager-cache: false

      - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
        with:
          python-version: "3.15"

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

      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          lfs: true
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

      - name: Prepare for trial workspaces
        run: |
          git submodule update --init --recursive ||
            echo "::warning::Trials will lack a submodule. Give actions/checkout a token, and submodules: recursive."
          mkdir -p ~/.cache/capkit/setup

      # capkit runs workspace.setup before the first trial of each tree that this cache does not have.
      - uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        with:
          path: ~/.cache/capkit/setup
          key: capkit-setup-${{ github.sha }}
          restore-keys: capkit-setup-

      - uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-gate-${{ github.event.pull_request.number || github.sha }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-gate-${{ github.event.pull_request.number || github.sha }}-

      - name: Judge the merge
        # Only the agent's own key has to exist. A fork's pull request gets none of these.
        env:
          CAPKIT_CACHE_KEY: ${{ secrets.CAPKIT_CACHE_KEY }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          ANTHROPIC_AUTH_TOKEN: ${{ secrets.ANTHROPIC_AUTH_TOKEN }}
          CLAUDE_CODE_OAUTH_TOKEN: ${{ secrets.CLAUDE_CODE_OAUTH_TOKEN }}
          CODEX_API_KEY: ${{ secrets.CODEX_API_KEY }}
          CODEX_ACCESS_TOKEN: ${{ secrets.CODEX_ACCESS_TOKEN }}
          GEMINI_API_KEY: ${{ secrets.GEMINI_API_KEY }}
          GOOGLE_CLOUD_ACCESS_TOKEN: ${{ secrets.GOOGLE_CLOUD_ACCESS_TOKEN }}
        run: |
          capkit="$RUNNER_TEMP/capkit/bin/capkit"
          "$capkit" ci load-trials "$RUNNER_TEMP/capkit-trials"
          trap '"$capkit" ci save-trials "$RUNNER_TEMP/capkit-trials"' EXIT
          "$capkit" gate --github --junit "$RUNNER_TEMP/capkit-gate.xml"

      - uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        if: always()
        with:
          path: ~/.cache/capkit/setup
          key: capkit-setup-${{ github.sha }}

      # Also after a failure, so that a rerun continues these trials and does not draw again.
      - uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        if: always()
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-gate-${{ github.event.pull_request.number || github.sha }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        if: always()
        with:
          name: capkit-gate-${{ github.run_attempt }}
          path: ${{ runner.temp }}/capkit-gate.xml
          if-no-files-found: ignore
