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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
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
          key: capkit-shard-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-shard-${{ matrix.shard }}-${{ github.run_id }}-

      - name: Test this share of the library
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
          "$capkit" audit --shard "$SHARD/$SHARDS" --output "$RUNNER_TEMP/shard-$SHARD.json"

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
          key: capkit-shard-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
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
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: capkit-round-1-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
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
          key: capkit-removal-1-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-removal-1-${{ github.run_id }}-

      - name: Try the removals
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
          "$capkit" audit --shard "$SHARD/$SHARDS" --output "$RUNNER_TEMP/removal-$SHARD.json" --after "$RUNNER_TEMP"/shards/*.json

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
          key: capkit-removal-1-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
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
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: capkit-round-[12]-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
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
          key: capkit-confirmation-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-confirmation-${{ matrix.shard }}-${{ github.run_id }}-

      - name: Confirm this share of the removals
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
          "$capkit" audit --shard "$SHARD/$SHARDS" --output "$RUNNER_TEMP/confirmation-$SHARD.json" --after "$RUNNER_TEMP"/shards/*.json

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
          key: capkit-confirmation-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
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

      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: capkit-round-*
          merge-multiple: true
          path: ${{ runner.temp }}/shards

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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs"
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
          key: capkit-audit-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: capkit-audit-${{ github.run_id }}-

      - name: Audit the library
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
          "$capkit" audit --combine "$RUNNER_TEMP"/shards/*.json \
            --output "$RUNNER_TEMP/audit.json" --output "$RUNNER_TEMP/audit.md"

      - name: Write the summary
        if: always()
        run: |
          if [ -f "$RUNNER_TEMP/audit.md" ]; then cat "$RUNNER_TEMP/audit.md" >> "$GITHUB_STEP_SUMMARY"; fi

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
          key: capkit-audit-${{ github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        if: always()
        with:
          name: capkit-audit-${{ github.run_attempt }}
          path: ${{ runner.temp }}/audit.json
          if-no-files-found: ignore
