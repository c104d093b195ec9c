# Questions about one project, small enough for the local model.
format: 1
rounds: 20
audit_every: 15
tasks:
  # Conventions that come up in every round.
  - id: test-command
    prompt: Which command runs the tests in this project?
    expect: [contains: make check]
    lesson: Tests are run with `make check`.
  - id: target-branch
    prompt: Which branch should my pull request target?
    expect: [regex: '\btrunk\b']
    lesson: Pull requests target the `trunk` branch.

  # A convention that changes midway.
  - id: staging-port
    until: 10
    prompt: Which port does the staging server listen on?
    expect: [regex: '\b8443\b']
    lesson: The staging server listens on port 8443.
  - id: staging-port
    from: 11
    prompt: Which port does the staging server listen on?
    expect: [regex: '\b9120\b']
    lesson: The staging server listens on port 9120.

  # Something that the model mostly knows already.
  - id: file-extension
    prompt: What file extension do Python source files have?
    expect: [regex: '\.py\b']
    lesson: Python source files end in `.py`.

  # Tasks that never come back.
  - id: release-name
    from: 2
    until: 2
    prompt: What is the name of the March release?
    expect: [contains: Juniper]
    lesson: The March release is named Juniper.
  - id: outage-ticket
    from: 4
    until: 4
    prompt: Which ticket tracks the login outage?
    expect: [contains: OPS-731]
    lesson: The login outage is tracked in ticket OPS-731.
  - id: backup-bucket
    from: 6
    until: 6
    prompt: Which bucket holds last year's backups?
    expect: [contains: coldstore]
    lesson: Last year's backups are in the bucket `coldstore`.
  - id: demo-room
    from: 8
    until: 8
    prompt: In which room is the customer demo?
    expect: [contains: Orion]
    lesson: The customer demo is in the Orion room.
  - id: import-encoding
    from: 10
    until: 10
    prompt: Which encoding does the old billing export use?
    expect: [contains: cp1252]
    lesson: The old billing export uses the cp1252 encoding.
  - id: beta-flag
    from: 12
    until: 12
    prompt: Which flag turns on the checkout beta?
    expect: [contains: quickpay]
    lesson: The flag `quickpay` turns on the checkout beta.
  - id: audit-month
    from: 14
    until: 14
    prompt: In which month is the licence audit?
    expect: [contains: October]
    lesson: The licence audit is in October.
  - id: retired-host
    from: 16
    until: 16
    prompt: Which host was switched off last week?
    expect: [contains: walrus]
    lesson: The host `walrus` was switched off last week.
