      - uses: actions/setup-node@<< actions["setup-node"] >>
        with:
          node-version: "<< node_version >>"
          package-manager-cache: false

      - uses: actions/setup-python@<< actions["setup-python"] >>
        with:
          python-version: "<< python_version >>"

      # Before the checkout, so that no file of the branch has a say in what judges it.
      - name: Install capkit
        env:
<% if source %>
          SOURCE: ${{ vars.CAPKIT_SOURCE || '<< source >>' }}
<% else %>
          SOURCE: ${{ vars.CAPKIT_SOURCE }}
<% endif %>
        run: |
          if [[ ! "$SOURCE" =~ ^git\+[^[:space:]]+@[0-9a-f]{40}$ ]]; then
            echo "::error::Set the repository variable CAPKIT_SOURCE to git+https://HOST/PATH@COMMIT: where capkit's source is, and a full commit id."
            exit 2
          fi
          python -I -m venv "$RUNNER_TEMP/capkit"
          "$RUNNER_TEMP/capkit/bin/pip" install --quiet "git-capkit @ $SOURCE"

      - uses: actions/checkout@<< actions["checkout"] >>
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
          "$RUNNER_TEMP/capkit/bin/capkit" ci needs<< needs >> > "$RUNNER_TEMP/capkit-needs"
          cd "$RUNNER_TEMP"
          bash -e capkit-needs

      << setup_steps["cache/restore"] | indent(6) >>

      - uses: actions/cache/restore@<< actions["cache"] >>
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: << cache >>-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: << cache >>-
