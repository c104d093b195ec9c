format: 1
states:
  detect:
    does: Look for a discrepancy
    returns: {type: object, required: [found], properties: {found: {type: boolean}}}
    branches:
      - {if: "!(detect.found)", next: end}
    next: gather
  gather:
    does: Gather the evidence
    next: normalize
  normalize:
    does: Put the evidence into one form
    next: compare
  compare:
    does: Compare it with policy
    returns: {type: object, required: [violations], properties: {violations: {type: array}}}
    branches:
      - {if: "length(compare.violations) == `0`", next: end}
    next: choose
  choose:
    does: Choose a remedy
    returns: &remedy {type: object, required: [action], properties: {action: {type: string}}}
    next: execute
  execute:
    does: Carry out the remedy
    effect: true
    returns: *remedy
    next: verify
  verify:
    does: Verify the remedy
    returns: &verdict {type: object, required: [ok], properties: {ok: {type: boolean}}}
    verify: verify.ok
    otherwise: gather
    next: monitor
  monitor:
    does: See that it lasts
    returns: *verdict
    verify: monitor.ok
    otherwise: gather
    next: end
loops: 2
checks:
  The remedy that is carried out is the one that was chosen: execute.action == choose.action
  Policy allows no remedy: choose.action == 'none'
  A case that was acted on ends verified and monitored: "!(previous.execute) || monitor.ok == `true`"
output: >-
  {outcome: (monitor && 'resolved') || (detect.found && 'within-policy') || 'nothing-found', remedy: execute}
