"""Build the environment of a child process, and remove its secret values from the output."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from capkit.redaction import redact_secrets

TEMPORARY_DIRECTORY_NAME = "tmp"
_INHERITED_VARIABLES = (
    *("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME"),
    *("COMSPEC", "PATHEXT", "SYSTEMDRIVE", "SYSTEMROOT", "WINDIR"),
    *("GOROOT", "JAVA_HOME", "LD_LIBRARY_PATH", "PYENV_ROOT", "PYENV_VERSION", "RUSTUP_HOME", "VIRTUAL_ENV"),
    *("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"),
)
# A proxy URL may contain a password, so only agents receive these in every case.
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_REGISTRY_VARIABLES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_NATIVE_TLS"),
    *("npm_config_registry", "NPM_CONFIG_REGISTRY", "COREPACK_NPM_REGISTRY", "YARN_NPM_REGISTRY_SERVER", "GOPROXY"),
)

_HOOK_VIRTUALENV_MARKERS = (".install_state_v1", ".install_state_v2")

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")


def read_environment_variables(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def get_registry_variables() -> dict[str, str]:
    """Return the variables that name a package registry or a proxy, except those with credentials."""
    variables = read_environment_variables((*_REGISTRY_VARIABLES, *PROXY_VARIABLES))
    return {name: value for name, value in variables.items() if "@" not in value and redact_secrets(value) == value}


def get_base_environment() -> dict[str, str]:
    """Return the variables that every child process receives."""
    # rustup would look for its toolchains in the child's empty home directory.
    rustup_home = Path.home() / ".rustup"
    defaults = {"RUSTUP_HOME": str(rustup_home)} if os.access(rustup_home, os.F_OK) else {}
    return _remove_hook_virtualenv(defaults | read_environment_variables(_INHERITED_VARIABLES))


def _remove_hook_virtualenv(environment: dict[str, str]) -> dict[str, str]:
    """Undo the pre-commit framework's activation of the virtualenv in which it installed capkit."""
    virtualenv = environment.get("VIRTUAL_ENV")
    if not virtualenv or not any(os.access(Path(virtualenv, name), os.F_OK) for name in _HOOK_VIRTUALENV_MARKERS):
        return environment
    entries = [
        entry for entry in environment.get("PATH", "").split(os.pathsep) if Path(entry).parent != Path(virtualenv)
    ]
    restored = {name: value for name, value in environment.items() if name != "VIRTUAL_ENV"}
    # The framework overwrote the user's VIRTUAL_ENV, whose programs are still on PATH.
    prefixes = (Path(entry).parent for entry in entries)
    if user_virtualenv := next((path for path in prefixes if os.access(path / "pyvenv.cfg", os.F_OK)), None):
        restored["VIRTUAL_ENV"] = str(user_virtualenv)
    return restored | {"PATH": os.pathsep.join(entries)}


def build_child_environment(home: Path, variables: Mapping[str, str | None]) -> dict[str, str]:
    """Return the environment of a child process. None in `variables` unsets an inherited variable."""
    temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(home / TEMPORARY_DIRECTORY_NAME))
    homes = {"HOME": str(home)}
    if os.name == "nt":
        homes |= dict.fromkeys(("USERPROFILE", "APPDATA", "LOCALAPPDATA"), str(home))
    environment = {**get_base_environment(), **temporary, **variables, **homes}
    return {name: value for name, value in environment.items() if value is not None}


def scrub_secrets(text: str, variables: Mapping[str, str]) -> str:
    """Replace each secret value of `variables` in `text` with the name of its variable."""
    secrets = {value: name for name, value in variables.items() if _SECRET_NAME.search(name)}
    secrets |= {password: name for name, value in variables.items() for password in _URL_PASSWORD.findall(value)}
    for secret in sorted(secrets, key=len, reverse=True):
        if not _is_placeholder(secret):
            text = text.replace(secret, f"[{secrets[secret]}]")
    return text


def _is_placeholder(value: str) -> bool:
    """Return whether `value` is too simple to scrub: a password such as "postgres" also occurs in correct answers."""
    return len(value) < 8 or (len(value) < 16 and value.isalpha())
