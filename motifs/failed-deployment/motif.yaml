format: 1
steps:
  detect: {tool: [deployment.py, detect]}
  gather: {tool: [deployment.py, gather]}
  normalize: {tool: [deployment.py, normalize]}
  compare: {tool: [deployment.py, compare]}
  choose: {tool: [deployment.py, choose]}
  execute:
    tool: [deployment.py, execute]
    effect: Change the live release or its settings
    probe: [deployment.py, probe]
    permissions: [deploy]
  verify: {tool: [deployment.py, verify]}
  monitor: {tool: [deployment.py, monitor]}
checks:
  The live release exists: [deployment.py, live_exists]
  A rollback would pass over a database migration: length(choose.migrations) > `0`
