"""Capabilities made in memory, for rules that need no repository."""

from capkit.library.capability import Capability
from capkit.storage import hash_json


def make_capability(name, goal=None, text="", **contract):
    contract = {"goal": goal or f"Follow {name}", **contract}
    return Capability(name, hash_json([contract, text]), contract, text)


def index_by_id(*capabilities):
    return {capability.id: capability for capability in capabilities}
