format: 1
steps:
  detect: {tool: [invoices.py, detect]}
  gather: {tool: [invoices.py, gather]}
  normalize: {tool: [invoices.py, normalize]}
  compare: {tool: [invoices.py, compare]}
  choose: {tool: [invoices.py, choose]}
  execute:
    tool: [invoices.py, execute]
    effect: Book a credit against the invoice
    probe: [invoices.py, probe]
    permissions: [write-books]
  verify: {tool: [invoices.py, verify]}
  monitor: {tool: [invoices.py, monitor]}
checks:
  The invoice names no known order: length(gather.unknown_orders) > `0`
  The invoice is not in the currency of its order: length(gather.currencies) > `1`
  The difference is above the limit in policy: compare.above_limit
  No more is credited than is still billed: to_number(choose.amount) <= to_number(normalize.open)
