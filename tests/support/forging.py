"""Sign ledger entries with a trusted key but fabricated results."""

from capkit.recording.writer import PendingEntry, get_capability_blobs, record_decisions

FORGED_RESULTS = {
    "guard": "claimed/main",
    "agent": "local",
    "model": None,
    "question": "gain",
    "against": "nothing",
    "verdict": "helps",
    "with": [30, 30],
    "without": [0, 30],
    "interval": [0.9, 1.0],
    "runs": 60,
    "cost": None,
    "earlier_attempts": 0,
}


def forge_entry(project, operation, name, **fields):
    snapshot = project.snapshot()
    subject = snapshot.get_capability(name)
    body = {"operation": operation, "capability": name, "digest": subject.digest, "results": [FORGED_RESULTS]}
    if operation == "admit":
        body["receipts"] = []
    if operation == "amend":
        body |= {"previous": snapshot.recorded_states[name].digest, "reason": "Only a rewording"}
    record_decisions(
        project.repo, [PendingEntry(f"Claim {name}", body | fields, get_capability_blobs(subject))], commit=True
    )
