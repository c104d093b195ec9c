format: 1
states:
  read:
    does: Read the files as they are committed
    next: plan
  plan:
    does: Plan the change
    returns:
      type: object
      required: [steps]
      properties: {steps: {type: array, minItems: 1, items: {type: string}}}
    next: build
  build:
    does: Build the change
    returns:
      type: object
      required: [message, files]
      properties:
        message: {type: string, pattern: '\S'}
        files: {type: object, minProperties: 1, additionalProperties: {type: string}}
    next: review
  review:
    does: Test the change in a copy
    returns: {type: object, required: [ok, diff], properties: {ok: {type: boolean}}}
    verify: review.ok
    otherwise: build
    receipt: failed-check
    next: approval
  approval:
    approval: true
    shows: review.diff
    otherwise: build
    receipt: rejected-review
    next: commit
  commit:
    effect: true
    next: end
steps:
  read: {tool: [delivery.py, read]}
  plan:
    agent: Plan the task in a few short steps. Only the files given may change.
    with: "{task: input.task, files: read.files}"
  build:
    agent: >-
      Carry out the plan. Give a commit message, and under `files` the whole new text of each file that changes.
      If there is an objection to your last attempt, meet it.
    with: >-
      {task: input.task, files: read.files, plan: plan.steps, last_attempt: previous.build.files,
      objections: [previous.review.reason, previous.approval.reason][?@]}
  # After `review` comes the command that tests this project. Put your own there.
  review: {tool: [delivery.py, review, python3, -B, -m, unittest]}
  commit:
    tool: [delivery.py, commit]
    effect: Commit the change to a new branch
    probe: [delivery.py, probe]
    permissions: [commit]
loops: 3
checks:
  What is committed is what was reviewed: commit.diff == review.diff
output: "{branch: commit.branch, commit: commit.commit}"
