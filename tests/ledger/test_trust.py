import random

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from capkit.ledger.chain import validate_entries
from tests.support.ledgers import DIGEST, NOTHING, Chain, SampleSigner

ADMIN, MEMBER, THIRD, OUTSIDER = map(SampleSigner, ("admin", "member", "third", "outsider"))
QUARANTINE = {"operation": "quarantine", "capability": "tests", "digest": DIGEST, "reason": "Stale"}
CONFIGURE = {"operation": "configure", "config": DIGEST, "reason": "New agent"}


@pytest.fixture
def chain():
    return Chain(ADMIN)


def make_recovery_body(signer, *disowned):
    return {"operation": "recover", "key": signer.key(), "entries": [entry.id for entry in disowned], "reason": "Lost"}


def test_trust_unknown_signer_entry_has_no_effect(chain):
    entry = chain.add(OUTSIDER)
    assert chain.faults == {("unknown-signer", entry.path)}
    assert chain.ledger.entries == (chain.root,)
    assert chain.ledger.heads == (chain.root.id,)


def test_trust_unknown_signer_cannot_add_key(chain):
    chain.trust(OUTSIDER, OUTSIDER)
    chain.add(OUTSIDER)
    assert chain.trusted == {ADMIN.name}
    assert len(chain.faults) == 2


def test_trust_init_signed_by_other_key_is_rejected():
    chain = Chain(ADMIN)
    chain.entries.clear()
    chain.add(OUTSIDER, {"operation": "init", "key": ADMIN.key(), "config": DIGEST}, after=[])
    assert not chain.trusted
    assert chain.faults


def test_trust_init_with_parent_grants_no_role(chain):
    entry = chain.add(OUTSIDER, {"operation": "init", "key": OUTSIDER.key(), "config": DIGEST})
    assert chain.faults == {("unknown-signer", entry.path)}


def test_trust_second_root_cannot_be_acknowledged(chain):
    other = Chain(OUTSIDER).root
    chain.entries[other.id] = other
    chain.acknowledge(ADMIN, other)
    assert chain.faults == {("second-root", other.path)}


@pytest.mark.parametrize(("role", "allowed"), [("receipts", 1), ("admit", 2), ("admin", 3)])
def test_trust_role_authorizes_only_its_operations(chain, role, allowed):
    chain.trust(ADMIN, MEMBER, role)
    entries = [chain.add(MEMBER, body) for body in (NOTHING, QUARANTINE, CONFIGURE)]
    assert chain.faults == {("not-authorised", entry.path) for entry in entries[allowed:]}


def test_trust_entry_before_grant_is_unauthorized(chain):
    chain.trust(ADMIN, MEMBER)
    early = chain.add(MEMBER, after=[chain.root])
    assert chain.faults == {("not-authorised", early.path)}


def test_trust_removal_uses_ancestry_not_time(chain):
    granted = chain.trust(ADMIN, MEMBER)
    before = chain.add(MEMBER, time=4_000_000_000)
    chain.remove(ADMIN, MEMBER)
    backdated = chain.add(MEMBER, time=1)
    on_an_old_parent = chain.add(MEMBER, after=[granted], time=1)

    assert before in chain.ledger.entries
    assert chain.faults == {("not-authorised", backdated.path), ("not-authorised", on_an_old_parent.path)}


def test_trust_removed_key_cannot_grant_on_old_parent(chain):
    granted = chain.trust(ADMIN, MEMBER)
    chain.remove(ADMIN, MEMBER)
    chain.trust(MEMBER, OUTSIDER, after=[granted])
    chain.add(OUTSIDER)
    assert chain.trusted == {ADMIN.name}
    assert len(chain.faults) == 2


def test_trust_removed_key_cannot_acknowledge_removal(chain):
    granted = chain.trust(ADMIN, MEMBER)
    removal = chain.remove(ADMIN, MEMBER)
    chain.acknowledge(MEMBER, removal, after=[granted])
    assert chain.trusted == {ADMIN.name}
    assert removal in chain.ledger.entries


def test_trust_second_grant_is_not_retroactive(chain):
    chain.trust(ADMIN, MEMBER)
    chain.remove(ADMIN, MEMBER)
    unauthorized_entry = chain.add(MEMBER)
    chain.trust(ADMIN, MEMBER)
    chain.add(MEMBER)
    assert chain.faults == {("not-authorised", unauthorized_entry.path)}


def test_trust_role_downgrade_keeps_permitted_concurrent_entries(chain):
    granted = chain.trust(ADMIN, MEMBER)
    chain.trust(ADMIN, MEMBER, "admit")
    chain.add(MEMBER, QUARANTINE, after=[granted])
    beyond = chain.add(MEMBER, CONFIGURE)
    assert chain.faults == {("not-authorised", beyond.path)}
    assert chain.ledger.keys[MEMBER.public.fingerprint].roles == ("receipts", "admit")


def test_trust_entry_concurrent_with_removal_needs_acknowledgement(chain):
    granted = chain.trust(ADMIN, MEMBER)
    concurrent_entry = chain.add(MEMBER)
    removal = chain.remove(ADMIN, MEMBER, after=[granted])
    chain.add(ADMIN, after=[concurrent_entry, removal])
    assert chain.faults == {("not-authorised", concurrent_entry.path)}

    chain.acknowledge(ADMIN, concurrent_entry)
    assert not chain.faults
    assert concurrent_entry in chain.ledger.recorded and concurrent_entry not in chain.ledger.entries


def test_trust_mutual_removal_revokes_both_until_acknowledged(chain):
    chain.trust(ADMIN, THIRD)
    granted = chain.trust(ADMIN, MEMBER)
    first = chain.remove(ADMIN, MEMBER)
    second = chain.remove(MEMBER, ADMIN, after=[granted])
    assert chain.trusted == {THIRD.name}
    assert chain.faults == {("not-authorised", first.path), ("not-authorised", second.path)}

    chain.acknowledge(THIRD, second, after=[granted])
    assert chain.trusted == {ADMIN.name, THIRD.name}
    assert not chain.faults


def test_trust_recovery_replaces_keys_and_keeps_ancestors(chain):
    chain.trust(ADMIN, MEMBER)
    past = chain.add(MEMBER)
    chain.add(THIRD, make_recovery_body(THIRD))
    late = chain.add(ADMIN, after=[past])
    assert chain.trusted == {THIRD.name}
    assert past in chain.ledger.entries
    assert chain.faults == {("not-authorised", late.path)}


def test_trust_later_recovery_withdraws_earlier_recovery(chain):
    decision = chain.add(ADMIN)
    unauthorized_recovery = chain.add(OUTSIDER, make_recovery_body(OUTSIDER), after=[chain.root])
    assert decision not in chain.ledger.entries

    chain.add(THIRD, make_recovery_body(THIRD, unauthorized_recovery), after=[unauthorized_recovery, decision])
    assert chain.trusted == {THIRD.name}
    assert decision in chain.ledger.entries
    assert not chain.faults


def test_trust_non_admin_cannot_withdraw_configure(chain):
    chain.trust(ADMIN, MEMBER, "admit")
    policy = chain.add(ADMIN, {**CONFIGURE, "capability": "tests"})
    chain.add(MEMBER, {"operation": "undo", "entry": policy.id, "capability": "tests", "reason": "Mine"})
    chain.add(MEMBER, {**QUARANTINE, "replaces": policy.id})
    chain.acknowledge(MEMBER, policy)
    assert policy in chain.ledger.entries


def test_validate_entries_payload_signed_twice_is_duplicate():
    signer = SampleSigner("admin", ec.generate_private_key(ec.SECP256R1()))
    chain = Chain(signer)
    duplicates = [chain.add(signer, after=[chain.root], time=5) for _ in range(2)]
    assert duplicates[0].id != duplicates[1].id
    assert [rule for rule, _ in chain.faults] == ["duplicate-entry"]
    assert len(chain.ledger.entries) == 2


@pytest.mark.parametrize("body", [{"operation": "teleport", "capability": []}, {"format": 2, "operation": "add-key"}])
def test_validate_entries_newer_format_suggests_upgrade(chain, body):
    chain.add(ADMIN, body)
    [finding] = chain.ledger.findings
    assert (finding.rule, finding.level) == ("newer-format", "undecided")
    assert "upgrade" in finding.fix
    assert chain.ledger.entries == (chain.root,)


def test_validate_entries_missing_parent_is_reported_once(chain):
    deleted, orphan, *_ = [chain.add(ADMIN) for _ in range(5)]
    del chain.entries[deleted.id]
    assert chain.faults == {("missing-parent", orphan.path)}


@pytest.mark.parametrize("seed", range(25))
def test_trust_random_graph_matches_reference_model(chain, seed):
    generator, ancestors, grants, removals, decisions = random.Random(seed), {chain.root: set()}, [], [], []
    for _ in range(30):
        parents = generator.sample(list(ancestors)[-4:], min(len(ancestors), generator.randint(1, 2)))
        signer, kind = (
            generator.choice([MEMBER, THIRD]),
            generator.choice([grants, grants, removals, decisions, decisions, decisions]),
        )
        if kind is decisions:
            entry = chain.add(signer, after=parents)
        else:
            entry = (chain.trust if kind is grants else chain.remove)(ADMIN, signer, after=parents)
        kind.append((entry, signer))
        ancestors[entry] = set(parents).union(*(ancestors[parent] for parent in parents))

    ledger = chain.ledger
    for decision, signer in decisions:
        revocations = [
            removal for removal, target in removals if target is signer and decision not in ancestors[removal]
        ]
        ancestor_grants = [grant for grant, target in grants if target is signer and grant in ancestors[decision]]
        assert (decision in ledger.entries) == any(
            ancestors[grant].issuperset(revocations) for grant in ancestor_grants
        )
    shuffled = validate_entries(dict(generator.sample(list(chain.entries.items()), len(chain.entries))))
    assert (shuffled.entries, shuffled.heads) == (ledger.entries, ledger.heads)
