"""The steps of a three-way match: an invoice may bill what was ordered and delivered, at the price agreed."""

import csv
import io
import json
import os
import re
import sys
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

# The same for a step and its probe, and for no other step of any run.
STEP = os.environ["CAPKIT_STEP"]
CREDITS = "credits.csv"
COLUMNS = {
    "invoices.csv": ("invoice", "order", "item", "quantity", "price", "currency"),
    "deliveries.csv": ("order", "item", "quantity"),
    CREDITS: ("invoice", "amount", "booked_by"),
}


def detect(books, case):
    evidence = gather(books, case)
    is_odd = evidence["unknown_orders"] or len(evidence["currencies"]) > 1
    return {"found": bool(is_odd or balance(evidence)["excess"] > 0)}


def gather(books, case):
    invoice, everything = case["input"]["invoice"].strip(), rows(books / "invoices.csv")
    lines = [row for row in everything if row["invoice"] == invoice]
    if not lines:
        sys.exit(f"invoices.csv has no invoice {invoice}")
    named, known = {line["order"] for line in lines}, read(books / "orders.json")
    orders = {name: known[name] for name in sorted(named) if name in known}
    return {
        "lines": lines,
        "billed_before": [row for row in everything[: everything.index(lines[0])] if row["order"] in named],
        "orders": orders,
        "unknown_orders": sorted(named - known.keys()),
        "currencies": sorted({each["currency"].upper() for each in (*lines, *orders.values())}),
        "deliveries": [row for row in rows(books / "deliveries.csv") if row["order"] in named],
        "credits": [row for row in rows(books / CREDITS) if row["invoice"] == invoice],
    }


def normalize(books, case):
    return balance(case["gather"])


def compare(books, case):
    policy, excess = read(books / "policy.json"), number(case["normalize"]["excess"])
    violations = case["normalize"]["differences"] if excess > number(policy["tolerance"]) else []
    return {"violations": violations, "excess": excess, "above_limit": excess > number(policy["limit"])}


def choose(books, case):
    remedy = {"action": "credit", "invoice": case["gather"]["lines"][0]["invoice"]}
    amount = {"amount": case["compare"]["excess"], "currency": case["gather"]["currencies"][0]}
    return remedy | amount | {"why": case["compare"]["violations"]}


def execute(books, case):
    if gather(books, case) != case["gather"]:
        sys.exit("the books have changed since this credit was worked out")
    file, remedy, added = inside(books / CREDITS), case["choose"], io.StringIO()
    before = file.read_bytes()
    writer = csv.DictWriter(added, table(file).fieldnames, lineterminator="\r\n" if b"\r\n" in before else "\n")
    writer.writerow({"invoice": remedy["invoice"], "amount": remedy["amount"], "booked_by": STEP})
    # In one step, so that a probe finds all of it or none.
    partial = file.with_suffix(".partial")
    partial.write_bytes(before + (b"" if before.endswith(b"\n") else b"\n") + added.getvalue().encode())
    partial.replace(file)
    return probe(books, case)


def probe(books, case):
    booked = (row for row in rows(books / CREDITS) if row["booked_by"] == STEP)
    return next(({"action": "credit", "invoice": row["invoice"], "amount": row["amount"]} for row in booked), None)


def verify(books, case):
    excess = balance(gather(books, case))["excess"]
    return {"ok": excess == 0, "reason": f"the invoice is still off by {excess}" if excess else None}


def monitor(books, case):
    bookers = [row["booked_by"] for row in gather(books, case)["credits"] if row["booked_by"]]
    twice = len(bookers) > len(set(bookers))
    return {"ok": not twice, "reason": "a credit was booked twice" if twice else None}


def balance(evidence):
    agreed = {
        (name, item.casefold()): terms
        for name, order in evidence["orders"].items()
        for item, terms in order["items"].items()
    }
    delivered, used = quantities(evidence["deliveries"]), quantities(evidence["billed_before"])
    billed, owed, differences = Decimal(), Decimal(), []
    for line in evidence["lines"]:
        key, quantity, price = key_of(line), number(line["quantity"]), number(line["price"])
        terms = agreed.get(key, {"quantity": 0, "price": 0})
        left = max(min(number(terms["quantity"]), delivered[key]) - used[key], 0)
        due, due_price = min(quantity, left), min(price, number(terms["price"]))
        used[key] += quantity
        billed, owed = billed + quantity * price, owed + due * due_price
        if (due, due_price) != (quantity, price):
            differences.append(f"{line['item']}: billed {quantity} at {price}, due {due} at {due_price}")
    still_billed = billed - sum(number(row["amount"]) for row in evidence["credits"])
    return {"open": still_billed, "excess": round(still_billed - owed, 2), "differences": differences}


def quantities(lines):
    totals = defaultdict(Decimal)
    for line in lines:
        totals[key_of(line)] += number(line["quantity"])
    return totals


def key_of(line):
    return line["order"], line["item"].casefold()


def number(value):
    """A comma is refused, because 1,250 is one number in London and another in Paris."""
    if not re.fullmatch(r"-?\d{1,12}(\.\d+)?", str(value)):
        sys.exit(f'"{value}" is not a number such as 1250.00')
    return Decimal(str(value))


def table(file):
    reader = csv.DictReader(io.StringIO(text(file)), restval="")
    if missing := [name for name in COLUMNS[file.name] if name not in (reader.fieldnames or ())]:
        sys.exit(f"{file} lacks the columns {', '.join(missing)}")
    return reader


def rows(file):
    reader, found = table(file), []
    for row in reader:
        if None in row:
            sys.exit(f"{file}:{reader.line_num} has more cells than there are columns")
        found.append({name: row[name].strip() for name in COLUMNS[file.name]})
    return found


def read(file):
    try:
        return json.loads(text(file), parse_float=str)
    except ValueError as error:
        sys.exit(f"{file} is not JSON: {error}")


def text(file):
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        sys.exit(f"{file} cannot be read as UTF-8: {error}")


def inside(path):
    if not path.resolve().is_relative_to(Path.cwd()):
        sys.exit(f"{path} is outside the repository")
    return path


STEPS = (detect, gather, normalize, compare, choose, execute, probe, verify, monitor)

if __name__ == "__main__":
    data = json.load(sys.stdin)
    step = next(step for step in STEPS if step.__name__ == sys.argv[1])
    json.dump(step(inside(Path(data["input"]["books"])), data), sys.stdout, default=str)
