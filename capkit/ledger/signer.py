"""Find, generate and use the user's signing key."""

import base64
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

lazy import platformdirs
lazy from cryptography.exceptions import UnsupportedAlgorithm
lazy from cryptography.hazmat.primitives import serialization
lazy from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from capkit.errors import InputError, RefusedError
from capkit.git.repository import Repository
from capkit.ledger import sshsig
from capkit.ledger.sshsig import unpack_fields
from capkit.storage import hash_bytes, sync_paths, write_atomically
from capkit.transaction import is_sync_enabled

SIGNING_KEY_SETTING = "capkit.signingKey"

_MAX_KEY_BYTES = 64 * 1024
_LITERAL_KEY_PREFIXES = ("key::", "ssh-ed25519 ", "ssh-rsa ", "ecdsa-sha2-", "sk-ssh-ed25519@", "sk-ecdsa-sha2-")
_OPENSSH_MAGIC = b"openssh-key-v1\0"


@dataclass(frozen=True, slots=True)
class Signer:
    # A path, or `key::` and a public key whose private key is in ssh-agent, as in Git's user.signingKey.
    source: str
    public: sshsig.PublicKey
    # None where ssh-keygen has to sign: the key has a passphrase, or is in an agent.
    private: sshsig.PrivateKey | None
    program: str

    def sign(self, payload: bytes) -> bytes:
        if self.private:
            return sshsig.sign_payload(self.private, payload)
        try:
            signature = sshsig.normalize_signature(self._sign_with_program(payload))
            if sshsig.verify_signature(signature, payload).blob != self.public.blob:
                raise ValueError("it signed with another key")
        except (OSError, ValueError) as error:
            fix = "load the key with `ssh-add`, or run this in a terminal; either needs OpenSSH 8.2 or later"
            raise RefusedError(
                "cannot-sign", f"{self.program} could not sign with {self.source}: {error}", fix
            ) from error
        return signature

    def check_usable(self) -> None:
        """Raise `RefusedError` early if the key needs a passphrase and there is no terminal to enter it."""
        if not self.private and not _has_terminal():
            self.sign(b"capkit is checking that this key can sign\n")

    def _sign_with_program(self, payload: bytes) -> bytes:
        with tempfile.TemporaryDirectory(prefix="capkit-") as temporary_directory:
            message, key = Path(temporary_directory, "message"), Path(self.source)
            message.write_bytes(payload)
            if self.source.startswith("key::"):
                key = Path(temporary_directory, "key.pub")
                key.write_text(f"{self.public.line}\n", encoding="utf-8")
            is_noninteractive = not _has_terminal()
            result = subprocess.run(
                [self.program, "-Y", "sign", "-n", "git", "-f", key, message],
                stdin=subprocess.DEVNULL if is_noninteractive else None,
                capture_output=True,
                # A new session has no controlling terminal to prompt on.
                start_new_session=is_noninteractive,
                env={"SSH_ASKPASS_REQUIRE": "never", **os.environ} if is_noninteractive else None,
            )
            if result.returncode:
                raise ValueError(result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
            return message.with_suffix(".sig").read_bytes()


def load_signer(repo: Repository, source: str, directory: Path | None = None) -> Signer:
    """Load the key in `source`: a public key line, or the path of a key file relative to `directory`."""
    program = repo.get_config_value("gpg.ssh.program") or "ssh-keygen"
    try:
        if source.startswith(_LITERAL_KEY_PREFIXES):
            public = sshsig.parse_public_key(source.removeprefix("key::"))
            return Signer(f"key::{public.line}", public, None, program)
        path = (directory or Path.cwd()) / Path(source).expanduser()
        private = _load_private_key(path) or _load_private_key(path.with_name(path.name.removesuffix(".pub")))
        return Signer(
            str(path), sshsig.derive_public_key(private) if private else _load_public_key(path), private, program
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        fix = "name an Ed25519, RSA or ECDSA key in OpenSSH's format; `capkit keys new` generates one"
        # Never echo a private key that was passed instead of its path.
        display_name = "given" if "PRIVATE KEY" in source else source
        raise InputError("bad-key", f"cannot use the key {display_name}: {reason}", fix) from error


def find_signer(repo: Repository, trusted: Collection[str] = ()) -> Signer | None:
    """Return the key configured for `repo`, else the user's first key whose fingerprint is `trusted`, else their
    first.
    """
    if configured := repo.get_config_value(SIGNING_KEY_SETTING):
        return load_signer(repo, configured, repo.root)
    signers = []
    for source in _iter_default_key_sources(repo):
        # user.signingKey often names an OpenPGP key, which is not an error.
        with contextlib.suppress(InputError):
            signers.append(load_signer(repo, source, repo.root))
    return min(signers, key=lambda signer: signer.public.fingerprint not in trusted, default=None)


def set_default_signer(repo: Repository, signer: Signer) -> None:
    repo.set_config_value(SIGNING_KEY_SETTING, signer.source)


def generate_signer(repo: Repository) -> Signer:
    private = ed25519.Ed25519PrivateKey.generate()
    public = sshsig.derive_public_key(private)
    path = _get_key_directory(repo) / f"ed25519-{hash_bytes(public.blob)[:12]}"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(0o600, exist_ok=False)
    encoding = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    path.write_bytes(private.private_bytes(*encoding))
    write_atomically(path.with_suffix(".pub"), f"{public.line} capkit\n".encode())
    sync_paths([path, path.parent] if is_sync_enabled(repo) else ())
    return load_signer(repo, str(path))


def list_signing_key_paths(repo: Repository) -> list[Path]:
    """Return the paths of the user's signing keys, which are hidden from the programs that guards start."""
    sources = [
        source
        for source in (repo.get_config_value(SIGNING_KEY_SETTING), repo.get_config_value("user.signingKey"))
        if source
    ]
    files = [
        repo.root / Path(name.removesuffix(".pub")).expanduser()
        for name in sources
        if not name.startswith(_LITERAL_KEY_PREFIXES)
    ]
    return [path for path in (_get_key_directory(repo), *files) if path.exists()]


def _get_key_directory(repo: Repository) -> Path:
    directory = platformdirs.user_config_path("capkit", appauthor=False) / "keys"
    # In a repository of dotfiles, `git add` would stage the key.
    return repo.state_directory / "keys" if directory.resolve().is_relative_to(repo.root) else directory


def _iter_default_key_sources(repo: Repository) -> Iterator[str]:
    if configured := repo.get_config_value("user.signingKey"):
        yield configured
    generated = sorted(_get_key_directory(repo).glob("*.pub"), key=lambda path: path.stat().st_mtime, reverse=True)
    yield from (str(path.with_suffix("")) for path in generated)


def _read_key_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_KEY_BYTES).removeprefix(b"\xef\xbb\xbf").strip()


def _load_private_key(path: Path) -> sshsig.PrivateKey | None:
    """Return the private key at `path`, or None if the file is missing, invalid or encrypted."""
    with contextlib.suppress(OSError, ValueError, TypeError, UnsupportedAlgorithm):
        data = _read_key_file(path)
        load = serialization.load_ssh_private_key if b"OPENSSH" in data else serialization.load_pem_private_key
        private = load(data, None)
        if isinstance(private, ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
            return private
    return None


def _load_public_key(path: Path) -> sshsig.PublicKey:
    data = _read_key_file(path)
    if data.startswith(b"-----BEGIN OPENSSH"):
        # The public key is not encrypted. It follows the cipher, the key derivation, its options and a count.
        blob = base64.b64decode(b"".join(data.splitlines()[1:-1])).removeprefix(_OPENSSH_MAGIC)
        start = sum(4 + len(field) for field in unpack_fields(blob, 3)) + 4
        return sshsig.parse_public_key_blob(unpack_fields(blob[start:], 1)[0])
    if data.startswith(b"-----BEGIN"):
        data = _read_key_file(path.with_name(f"{path.name}.pub"))
    return sshsig.parse_public_key(data.decode(errors="replace"))


def _has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()
