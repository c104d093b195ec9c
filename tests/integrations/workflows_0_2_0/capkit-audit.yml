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
  shard:
    name: capkit audit shard
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # Count from 1 to as many machines as you like. They share the policy's caps.
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}
      SHARDS: ${{ strategy.job-total }}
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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
          cd "$RUNNER_TEMP"
          bash -e capkit-needs

      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-shard-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-shard-${{ matrix.shard }}-${{ github.run_id }}-

      - name: Test this share of the library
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
          "$capkit" audit --share-caps --shard "$SHARD/$SHARDS" --output "$RUNNER_TEMP/shard-$SHARD.json"

      # Also after a failure, so that a rerun continues these trials and does not draw again.
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: always()
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-shard-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: capkit-round-1-${{ matrix.shard }}
          path: ${{ runner.temp }}/shard-${{ matrix.shard }}.json
          if-no-files-found: error
          overwrite: true

  removal:
    name: capkit audit removal
    needs: shard
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    env:
      SHARD: 1
      SHARDS: 1
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: capkit-round-1-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
          cd "$RUNNER_TEMP"
          bash -e capkit-needs

      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-removal-1-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-removal-1-${{ github.run_id }}-

      - name: Try the removals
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
          "$capkit" audit --share-caps --shard "$SHARD/$SHARDS" --output "$RUNNER_TEMP/removal-$SHARD.json" --after "$RUNNER_TEMP"/shards/*.json

      # Also after a failure, so that a rerun continues these trials and does not draw again.
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: always()
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-removal-1-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: capkit-round-2-1
          path: ${{ runner.temp }}/removal-1.json
          if-no-files-found: error
          overwrite: true

  confirmation:
    name: capkit audit confirmation
    needs: removal
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # Count from 1 to as many machines as you like. They share the policy's caps.
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}
      SHARDS: ${{ strategy.job-total }}
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: capkit-round-[12]-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
          cd "$RUNNER_TEMP"
          bash -e capkit-needs

      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-confirmation-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-confirmation-${{ matrix.shard }}-${{ github.run_id }}-

      - name: Confirm this share of the removals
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
          "$capkit" audit --share-caps --shard "$SHARD/$SHARDS" --output "$RUNNER_TEMP/confirmation-$SHARD.json" --after "$RUNNER_TEMP"/shards/*.json

      # Also after a failure, so that a rerun continues these trials and does not draw again.
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: always()
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-confirmation-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: capkit-round-3-${{ matrix.shard }}
          path: ${{ runner.temp }}/confirmation-${{ matrix.shard }}.json
          if-no-files-found: error
          overwrite: true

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

      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: capkit-round-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
          cd "$RUNNER_TEMP"
          bash -e capkit-needs

      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-audit-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-audit-${{ github.run_id }}-

      - name: Audit the library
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
          "$capkit" audit --share-caps --combine "$RUNNER_TEMP"/shards/*.json \
            --output "$RUNNER_TEMP/audit.json" --output "$RUNNER_TEMP/audit.md"

      - name: Write the summary
        if: always()
        run: |
          if [ -f "$RUNNER_TEMP/audit.md" ]; then cat "$RUNNER_TEMP/audit.md" >> "$GITHUB_STEP_SUMMARY"; fi

      # Also after a failure, so that a rerun continues these trials and does not draw again.
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: always()
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: capkit-audit-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        if: always()
        with:
          name: capkit-audit-${{ github.run_attempt }}
          path: ${{ runner.temp }}/audit.json
          if-no-files-found: ignore
