import base64
import contextlib
import random

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st

from capkit.documents.schema import load_schema
from capkit.ledger import sshsig
from capkit.ledger.entry import EMPTY_TREE, REQUIRED_ROLES, decode_entry, encode_signed_commit
from capkit.ledger.sshsig import unpack_fields
from tests.support.ledgers import NOTHING, SampleSigner

CURVES = [ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1()]
KEYS = {
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
    "ecdsa": lambda: ec.generate_private_key(CURVES[0]),
}
IDENTITY = "Someone <someone@example.com> 1800000000 +0000"
AUTHOR = SampleSigner("author")


def decode_armor(signature):
    return base64.b64decode(b"".join(signature.split(b"\n")[1:-1]))


def encode_armor(blob, width=70):
    text = base64.b64encode(blob)
    lines = [text[start : start + width] for start in range(0, len(text), width)]
    return b"\n".join([b"-----BEGIN SSH SIGNATURE-----", *lines, b"-----END SSH SIGNATURE-----"])


def pack_strings(*parts):
    return b"".join(len(part).to_bytes(4) + part for part in parts)


def make_signed_commit(message, tree=EMPTY_TREE, parents=()):
    return encode_signed_commit(tree, parents, IDENTITY, IDENTITY, message, AUTHOR.sign)


@pytest.mark.parametrize("kind", KEYS)
def test_decode_entry_any_flipped_bit_raises(kind):
    data = SampleSigner("author", KEYS[kind]()).write(["a" * 64])
    assert decode_entry(data).parents == ("a" * 64,)
    for position in range(len(data)):
        for bit in range(8):
            with pytest.raises(ValueError):
                decode_entry(data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :])


@pytest.mark.parametrize(
    "reencode", [lambda blob: encode_armor(blob, 64), lambda blob: encode_armor(blob + b"\0\0\0\0")]
)
def test_verify_signature_rewrapped_or_padded_raises(reencode):
    signature = AUTHOR.sign(b"words")
    assert sshsig.verify_signature(encode_armor(decode_armor(signature)), b"words").line == AUTHOR.public.line
    with pytest.raises(ValueError, match="standard encoding"):
        sshsig.verify_signature(reencode(decode_armor(signature)), b"words")


@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve.name)
def test_verify_signature_high_s_ecdsa_raises(curve):
    signature = sshsig.sign_payload(ec.generate_private_key(curve), b"words")
    *head, wrapped = unpack_fields(decode_armor(signature)[10:], 5)
    algorithm, value = unpack_fields(wrapped, 2)
    r, s = unpack_fields(value, 2)
    high = curve.group_order - int.from_bytes(s)
    wrapped = pack_strings(algorithm, pack_strings(r, high.to_bytes(high.bit_length() // 8 + 1)))
    high_s_signature = encode_armor(decode_armor(signature)[:10] + pack_strings(*head, wrapped))

    with pytest.raises(ValueError, match="standard encoding"):
        sshsig.verify_signature(high_s_signature, b"words")
    assert sshsig.normalize_signature(high_s_signature) == signature
    assert sshsig.verify_signature(signature, b"words")


def test_derive_public_key_short_rsa_key_raises():
    with pytest.raises(ValueError, match="2048"):
        sshsig.derive_public_key(rsa.generate_private_key(65537, 1024))


@pytest.mark.parametrize(
    "body",
    [
        '{"format": 1}',
        '{"format": true, "operation": "receipts", "receipts": []}',
        '{"format": 0, "operation": "receipts", "receipts": []}',
        '{"format": 1, "operation": "admit"}',
        '{"format": 1, "operation": "retire", "operation": "receipts", "receipts": []}',
        '{"format": 1, "operation": "receipts", "receipts": [], "x": NaN}',
        '{"format": 1, "operation": "inherit", "capabilities": {"\\ud800": "\\ud800"}}',
        '{"format": 1, "operation": "inherit", "capabilities": {"../up": "' + "d" * 64 + '"}}',
        '{"format": 1, "operation": "add-key", "key": {"name": "a", "roles": ["admit"], "public_key": "x y"}}',
        '{"format": 1, "x": ' + "[" * 100_000 + "]" * 100_000 + "}",
    ],
    ids=lambda body: body[:90],
)
def test_decode_entry_signed_malformed_body_raises(body):
    with pytest.raises(ValueError):
        decode_entry(make_signed_commit(f"Subject\n\n{body}\n"))


def test_decode_entry_ordinary_signed_commit_raises():
    message = 'Subject\n\n{"format": 1, "operation": "receipts", "receipts": []}\n'
    assert decode_entry(make_signed_commit(message)).subject == "Subject"
    with pytest.raises(ValueError, match="empty tree"):
        decode_entry(make_signed_commit(message, tree="e" * 64))
    with pytest.raises(ValueError, match="repeated"):
        decode_entry(make_signed_commit(message, parents=["a" * 64] * 2))


@given(st.text(), st.dictionaries(st.text().map("x-{}".format), st.integers(-(2**53), 2**53) | st.text(), max_size=3))
def test_decode_entry_unknown_fields_round_trip(reason, extra):
    body = {**NOTHING, "reason": reason, **extra}
    assert decode_entry(AUTHOR.write(body=body)).body == {"format": 1, **body}


@pytest.mark.parametrize("kind", KEYS)
def test_verify_signature_random_corruption_raises_value_error(kind):
    generator, blob = random.Random(kind), decode_armor(sshsig.sign_payload(KEYS[kind](), b"words"))
    accepted = set()
    for _ in range(3000):
        start = generator.randrange(len(blob))
        corrupted = blob[:start] + generator.randbytes(generator.randrange(5)) + blob[start + generator.randrange(5) :]
        with contextlib.suppress(ValueError):
            sshsig.verify_signature(encode_armor(corrupted), b"words")
            accepted.add(corrupted)
    assert accepted == {blob}


def test_required_roles_match_schema_operations():
    described = {block["if"]["properties"]["operation"]["const"] for block in load_schema("entry")["allOf"]}
    assert described == REQUIRED_ROLES.keys()
