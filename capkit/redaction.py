"""Remove secrets, e-mail addresses, home paths and control characters from text.

Ledger entries cannot be edited, so text is redacted before it is recorded.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

lazy from capkit.secret_scan import find_secrets
lazy from capkit.secret_scan.bindings import is_secret_member
lazy from capkit.secret_scan.patterns import PRIVATE_KEY
lazy from capkit.secret_scan.values import find_random_tokens

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

SECRET = "[secret]"
EMAIL = "[email]"

_ANSI_CODE = re.compile(r"(?:\x1b|\\u001b)\[[\d;]*[mK]")
_MAX_NAME_DISTANCE = 300
_EXCERPT_MARGIN = 4096
_EMAIL_ADDRESS = re.compile(
    r"(?<![\w.%+-])(?!git@)[\w.%+'-]{1,64}(?:@|%40)(?!\dx\.)(?:[\w-]{1,63}\.){1,8}[^\W\d_]{2,24}(?![\w-])"
)
_PATH_START = r"(?:(?<![\w.~/\\\]-])|(?<=file://)|(?<=\\[nt])|(?<=\s-[A-Za-z]))"
_USER = r"[^\s/\\:;,\"'`<>|()\[\]{}*]*[\w$]"
_HOME_PATH = re.compile(
    rf"{_PATH_START}(?:"
    rf"(?:/?[A-Za-z]:|(?:/mnt|/cygdrive)?/[a-z])[\\/]+(?i:users)[\\/]+(?:\w[\w.-]*(?: \w[\w.-]*){{1,2}}(?=\\)|{_USER})"
    rf"|(?:/var|/usr|/export|/System/Volumes/Data)?/(?:home|Users)/{_USER}"
    rf"|\\+wsl[\w.$]*\\+[\w.-]+\\+home\\+{_USER}|%2F(?:home|Users)%2F[\w.-]+"
    r"|(?:/var)?/root(?![\w-]|\.\w))"
)
# A prefilter: every match of `_HOME_PATH` contains this, and searching for it is twenty times as fast.
_HOME_KEYWORD = re.compile(r"[/\\F](?:home|(?i:users)|root)")
# Claude Code names a project's directory after its path, with dashes for the slashes.
_DASHED_HOME = re.compile(r"(?<=[/\\])(?:[A-Z]-)?-(?:home|Users)-\w+")


def escape_controls(text: str) -> str:
    """Escape the characters in `text` that control a terminal, hide text or reverse its direction."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def redact(text: str) -> str:
    """Replace the secrets and personal data in `text`. The function is idempotent."""
    # One replacement can expose another match, such as a home path nested in a home path.
    while (redacted := _redact_once(text)) != text:
        text = redacted
    return text


def redact_secrets(text: str, *, include_random: bool = True) -> str:
    """Replace the secrets in `text`, and keep e-mail addresses and paths.

    With `include_random` false, a token is kept if only its randomness suggests a secret, as for a record's id.
    """
    text = strip_ansi_codes(text).encode(errors="replace").decode()
    spans = [(span.start, span.end) for span in find_secrets(text)]
    return _replace_spans(text, [*spans, *(find_random_tokens(text) if include_random else ())])


def redact_excerpt(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of `text` on one line. Secrets are replaced before it is truncated."""
    return " ".join(redact_secrets(text[: max_length + _EXCERPT_MARGIN]).split())[:max_length]


def redact_document(value: Any, *, include_random: bool = True) -> Any:
    """Return the JSON `value` with the secrets in its strings replaced, including those that only a key identifies."""

    def redact_member(key: str, member: Any) -> Any:
        if isinstance(member, str):
            return SECRET if is_secret_member(key, member) else redact_secrets(member, include_random=include_random)
        if isinstance(member, Mapping):
            return {name: redact_member(str(name), item) for name, item in member.items()}
        return [redact_member(key, item) for item in member] if isinstance(member, list | tuple) else member

    return redact_member("", value)


def redact_and_elide(text: str, max_length: int) -> str:
    """Return the redacted start and end of `text`, about `max_length` characters in total."""
    # Redact a margin too, so that the cut does not separate a value from the name that identifies it as a secret.
    return _elide_middle(
        redact(_elide_middle(PRIVATE_KEY.sub(SECRET, text), max_length + 2 * _MAX_NAME_DISTANCE)), max_length
    )


def redact_and_truncate(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of the redacted `text`, with an ellipsis if it is longer."""
    # Redact a margin too, up to the end of a line, because a truncated secret is not detected.
    cleaned = PRIVATE_KEY.sub(SECRET, strip_ansi_codes(text))
    end = cleaned.find("\n", max_length + _MAX_NAME_DISTANCE)
    redacted = redact(cleaned if end < 0 else cleaned[:end])
    return redacted if end < 0 and len(redacted) <= max_length else f"{redacted[:max_length]}…"


def strip_ansi_codes(text: str) -> str:
    """Remove colour codes. Their final letter would join the next word and prevent patterns from matching."""
    return _ANSI_CODE.sub("", text)


def _elide_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` by removing its middle. Cut at whitespace, since a partial token is not
    detected.
    """
    if len(text) <= max_length:
        return text
    start, end = text[: max_length // 2], text[-max_length // 2 :]
    leading_words, trailing_words = re.match(r".*\s", start, re.DOTALL), re.search(r"\s.*", end, re.DOTALL)
    return f"{leading_words[0] if leading_words else ''}[...]{trailing_words[0] if trailing_words else ''}"


def _redact_once(text: str) -> str:
    return redact_personal_data(redact_secrets(text))


def redact_personal_data(text: str) -> str:
    """Replace the home directories and e-mail addresses in `text`."""
    if (home := str(Path.home())) in text:
        text = _compile_home_pattern(home).sub("~", text)
    text = _DASHED_HOME.sub("~", _HOME_PATH.sub("~", text) if _HOME_KEYWORD.search(text) else text)
    return _EMAIL_ADDRESS.sub(_replace_email_address, text) if "@" in text or "%40" in text else text


def _replace_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Replace each of `spans` in `text` with one marker, merging those that overlap."""
    parts: list[str] = []
    index = 0
    for start, end in sorted(spans):
        if start > index or not parts:
            parts += [text[index:start], SECRET]
        index = max(index, end)
    return "".join([*parts, text[index:]])


@functools.cache
def _compile_home_pattern(home: str) -> re.Pattern[str]:
    """Return a pattern that matches the directory `home` at the start of a path. For `/` it never matches."""
    return re.compile(rf"{_PATH_START}{re.escape(home)}(?![\w-]|\.\w)" if Path(home).name else r"(?!)")


def _replace_email_address(match: re.Match[str]) -> str:
    opening_quotes = match[0][: len(match[0]) - len(match[0].lstrip("'"))]
    return opening_quotes + EMAIL
