"""Store, group and triage receipts and mined drafts."""
