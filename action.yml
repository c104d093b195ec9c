name: capkit
description: Judge a change to a library of AI-agent rules and skills, or audit the library.

inputs:
  command:
    description: gate, or audit. Check the repository out first, with a fetch-depth of 0.
    default: gate
  node-version:
    description: The Node.js version to install for the agent programs. Pass an empty string to keep the job's own.
    default: "26"

runs:
  using: composite
  steps:
    - uses: actions/setup-node@949feb2413d6458794dcd2491c4babbbce0c15c1 # v7.1.0
      if: inputs.node-version != ''
      with:
        node-version: ${{ inputs.node-version }}
        package-manager-cache: false

    - id: python
      uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
      with:
        python-version: "3.15"
        update-environment: false

    - name: Install capkit
      shell: bash
      working-directory: ${{ runner.temp }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        if [[ "$GITHUB_ACTION_PATH/" == "$GITHUB_WORKSPACE"/* ]]; then
          echo "::error::This copy of capkit is part of the checkout, so it must not judge it. Name the action as OWNER/REPOSITORY@COMMIT."
          exit 2
        fi
        "$PYTHON" -I -m venv "$RUNNER_TEMP/capkit"
        "$RUNNER_TEMP/capkit/bin/pip" install --quiet "$GITHUB_ACTION_PATH"

    - name: Install the sandbox
      shell: bash
      run: |
        sudo apt-get update -qq
        sudo apt-get install -y -qq bubblewrap
        sudo sysctl -q -e -w kernel.apparmor_restrict_unprivileged_userns=0

    - name: Install the agent
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
      run: |
        case "$COMMAND" in
          gate) "$RUNNER_TEMP/capkit/bin/capkit" ci needs --github > "$RUNNER_TEMP/capkit-needs" ;;
          audit) "$RUNNER_TEMP/capkit/bin/capkit" ci needs > "$RUNNER_TEMP/capkit-needs" ;;
          *) echo "::error::The input 'command' must be gate or audit."; exit 2 ;;
        esac
        cd "$RUNNER_TEMP"
        bash -e capkit-needs

    - uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ runner.temp }}/capkit-trials
        key: capkit-${{ inputs.command }}-${{ github.event.pull_request.number || github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: capkit-${{ inputs.command }}-${{ github.event.pull_request.number || github.run_id }}-

    - name: Run capkit
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
      run: |
        capkit="$RUNNER_TEMP/capkit/bin/capkit" output="$RUNNER_TEMP/capkit-output"
        "$capkit" ci load-trials "$RUNNER_TEMP/capkit-trials"
        trap '"$capkit" ci save-trials "$RUNNER_TEMP/capkit-trials"' EXIT
        if [ "$COMMAND" = gate ]; then
          "$capkit" gate --github --junit "$output/capkit-gate.xml"
        else
          mkdir -p "$output"
          "$capkit" audit --output "$output/audit.json" --output "$RUNNER_TEMP/audit.md"
        fi

    - name: Write the audit's summary
      if: always()
      shell: bash
      run: |
        if [ -f "$RUNNER_TEMP/audit.md" ]; then cat "$RUNNER_TEMP/audit.md" >> "$GITHUB_STEP_SUMMARY"; fi

    - uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      if: always()
      with:
        path: ${{ runner.temp }}/capkit-trials
        key: capkit-${{ inputs.command }}-${{ github.event.pull_request.number || github.run_id }}-${{ github.run_id }}-${{ github.run_attempt }}

    - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
      if: always()
      with:
        name: capkit-${{ inputs.command }}-${{ github.run_attempt }}
        path: ${{ runner.temp }}/capkit-output
        if-no-files-found: ignore
