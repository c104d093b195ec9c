"""Encode OpenSSH keys, and create and verify OpenSSH signatures (PROTOCOL.sshsig) in process.

An entry's id covers its signature, so anybody could create a second entry by re-encoding a signature. This module
therefore accepts exactly one encoding of each signature.
"""

import base64
import functools
import hashlib
from dataclasses import dataclass

lazy from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
lazy from cryptography.hazmat.primitives import hashes, serialization
lazy from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils

# Nothing at module level uses cryptography, so a command that finds every entry in the cache does not import it.
type PrivateKey = ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey
type _Verifier = ed25519.Ed25519PublicKey | rsa.RSAPublicKey | ec.EllipticCurvePublicKey

_BEGIN, _END = b"-----BEGIN SSH SIGNATURE-----", b"-----END SSH SIGNATURE-----"
_MAGIC, _VERSION = b"SSHSIG", b"\0\0\0\1"
_RSA_BITS = range(2048, 16385)
# The order of each curve's group.
_CURVE_ORDERS = {
    "ecdsa-sha2-nistp256": 2**256 - 0xFFFFFFFF00000000000000004319055258E8617B0C46353D039CDAAF,
    "ecdsa-sha2-nistp384": 2**384 - 0x389CB27E0BC8D220A7E5F24DB74F58851313E695333AD68D,
    "ecdsa-sha2-nistp521": 2**521 - 0x5AE79787C40D069948033FEB708F65A2FC44A36477663B851449048E16EC79BF7,
}


def unpack_fields(data: bytes, count: int) -> list[bytes]:
    """Return the first `count` length-prefixed strings in `data`."""
    fields, position = [], 0
    for _ in range(count):
        start = position + 4
        position = start + int.from_bytes(data[position:start])
        if position > len(data):
            raise ValueError("the SSH data is truncated")
        fields.append(data[start:position])
    return fields


def pack_fields(*parts: bytes) -> bytes:
    return b"".join([len(part).to_bytes(4) + part for part in parts])


def parse_key_blob(line: str) -> bytes:
    """Return the binary key in `line`, a line of a .pub file."""
    words = line.split()
    if len(words) < 2:
        raise ValueError("this is not an OpenSSH public key")
    return base64.b64decode(words[1], validate=True)


def get_key_type(blob: bytes) -> str:
    return unpack_fields(blob, 1)[0].decode("ascii")


def format_key_line(blob: bytes) -> str:
    return f"{get_key_type(blob)} {base64.b64encode(blob).decode()}"


def compute_fingerprint(blob: bytes) -> str:
    return f"SHA256:{base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip('=')}"


@dataclass(frozen=True, slots=True, eq=False)
class PublicKey:
    kind: str
    blob: bytes
    # The line of a .pub file, without the comment.
    line: str
    fingerprint: str
    verifier: _Verifier

    @property
    def algorithm(self) -> bytes:
        return b"rsa-sha2-512" if self.kind == "ssh-rsa" else self.kind.encode()


def parse_public_key(line: str) -> PublicKey:
    """Parse the .pub `line`. Raise `ValueError` if the key is invalid or of an unsupported type."""
    return parse_public_key_blob(parse_key_blob(line))


@functools.lru_cache(maxsize=4096)
def parse_public_key_blob(blob: bytes) -> PublicKey:
    kind, line = get_key_type(blob), format_key_line(blob)
    if kind not in ("ssh-ed25519", "ssh-rsa", *_CURVE_ORDERS):
        raise ValueError(f"the key type {kind[:60]} is not Ed25519, RSA or ECDSA")
    try:
        verifier = serialization.load_ssh_public_key(line.encode())
    except (UnsupportedAlgorithm, NotImplementedError, IndexError, OverflowError) as error:
        raise ValueError("the key is damaged") from error
    if (
        not isinstance(verifier, ed25519.Ed25519PublicKey | rsa.RSAPublicKey | ec.EllipticCurvePublicKey)
        or _serialize_public_key(verifier) != line
    ):
        raise ValueError("the key is not in its standard encoding")
    if isinstance(verifier, rsa.RSAPublicKey) and verifier.key_size not in _RSA_BITS:
        raise ValueError("an RSA key needs 2048 to 16384 bits")
    return PublicKey(kind, blob, line, compute_fingerprint(blob), verifier)


def derive_public_key(private: PrivateKey) -> PublicKey:
    return parse_public_key(_serialize_public_key(private.public_key()))


def sign_payload(private: PrivateKey, payload: bytes) -> bytes:
    key, message = derive_public_key(private), _build_signed_message(payload)
    if isinstance(private, ed25519.Ed25519PrivateKey):
        value = private.sign(message)
    elif isinstance(private, rsa.RSAPrivateKey):
        value = private.sign(message, padding.PKCS1v15(), hashes.SHA512())
    else:
        value = _pack_integers(*utils.decode_dss_signature(private.sign(message, _get_ecdsa_algorithm(key))))
    return _encode_signature(key, value)


def normalize_signature(signature: bytes) -> bytes:
    """Return the canonical encoding of a `signature` that another program created."""
    return _encode_signature(*_decode_signature(signature.replace(b"\r", b"").strip()))


def verify_signature(signature: bytes, payload: bytes) -> PublicKey:
    """Return the key that signed `payload`. Raise `ValueError` if `signature` is invalid or not canonical."""
    key, value = _decode_signature(signature)
    if _encode_signature(key, value) != signature:
        raise ValueError("the signature is not in its standard encoding")
    message = _build_signed_message(payload)
    try:
        if isinstance(key.verifier, ed25519.Ed25519PublicKey):
            key.verifier.verify(value, message)
        elif isinstance(key.verifier, rsa.RSAPublicKey):
            key.verifier.verify(value, message, padding.PKCS1v15(), hashes.SHA512())
        else:
            key.verifier.verify(
                utils.encode_dss_signature(*_unpack_integers(value)), message, _get_ecdsa_algorithm(key)
            )
    except InvalidSignature as error:
        raise ValueError("the signature does not match the content") from error
    return key


def _get_ecdsa_algorithm(key: PublicKey) -> ec.ECDSA:
    hashes_by_curve = {"nistp256": hashes.SHA256(), "nistp384": hashes.SHA384(), "nistp521": hashes.SHA512()}
    return ec.ECDSA(hashes_by_curve[key.kind.removeprefix("ecdsa-sha2-")])


def _pack_integers(*numbers: int) -> bytes:
    return pack_fields(*(number.to_bytes(number.bit_length() // 8 + 1) for number in numbers))


def _unpack_integers(value: bytes) -> tuple[int, int]:
    r, s = unpack_fields(value, 2)
    return int.from_bytes(r), int.from_bytes(s)


def _serialize_public_key(verifier: _Verifier) -> str:
    return verifier.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


# Git's namespace, an empty reserved field and the hash.
_CONTEXT = pack_fields(b"git", b"", b"sha512")


def _build_signed_message(payload: bytes) -> bytes:
    return _MAGIC + _CONTEXT + pack_fields(hashlib.sha512(payload).digest())


def _decode_signature(signature: bytes) -> tuple[PublicKey, bytes]:
    blob = base64.b64decode(signature[len(_BEGIN) : -len(_END)])
    key, *_, wrapped = unpack_fields(blob[len(_MAGIC + _VERSION) :], 5)
    return parse_public_key_blob(key), unpack_fields(wrapped, 2)[1]


def _encode_signature(key: PublicKey, value: bytes) -> bytes:
    if key.kind in _CURVE_ORDERS:
        # (r, s) and (r, -s) both verify. The lower s is canonical.
        (r, s), order = _unpack_integers(value), _CURVE_ORDERS[key.kind]
        value = _pack_integers(r, min(s % order, -s % order))
    elif isinstance(key.verifier, rsa.RSAPublicKey):
        value = value.lstrip(b"\0").rjust((key.verifier.key_size + 7) // 8, b"\0")
    text = base64.b64encode(
        _MAGIC + _VERSION + pack_fields(key.blob) + _CONTEXT + pack_fields(pack_fields(key.algorithm, value))
    )
    return b"\n".join([_BEGIN, *[text[start : start + 70] for start in range(0, len(text), 70)], _END])
