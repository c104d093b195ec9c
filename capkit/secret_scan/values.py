"""Classify the parts of a possible secret: how secret-like a name is, and whether a value is a random literal."""

import functools
import itertools
import re
import string
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple, cast


class _LazyPattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self._arguments = pattern, flags

    def __getattr__(self, name: str) -> object:
        value = getattr(re.compile(*self._arguments), name)
        setattr(self, name, value)
        return value


def compile_lazily(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Return `pattern`, to be compiled on first use. A typical text needs few of the scanner's patterns."""
    return cast(re.Pattern[str], _LazyPattern(pattern, flags))


# The 250 most frequent letter pairs in the words of Python's standard library, where they make up 96% of all pairs.
_SUCCESSORS = (
    "a:bcdfgiklmnprstuvy b:aeijlorsu c:acehiklortu d:adeilorsu e:acdefgilmnpqrstvwxy f:aefilortu g:aehilnrsu h:aeiort "
    "i:abcdefglmnoprstvxz j:e k:eis l:adeilostuy m:abeimopsu n:acdefgiklnostuv o:abcdegiklmnoprstuvw p:aeiloprstuy q:u "
    "r:acdegikmnorstuy s:acehilopstuy t:acdehiloprstuy u:abcdegilmnprst v:aei w:aehinor x:ceipt y:pst z:e"
)
_COMMON_PAIRS = frozenset(
    variant
    for entry in _SUCCESSORS.split()
    for pair in (entry[0] + successor for successor in entry[2:])
    for variant in (pair, pair.upper(), pair.capitalize())
)
_CHARACTER_CLASSES = (
    *(string.ascii_lowercase, string.ascii_uppercase, string.digits),
    *("_-./", ":,=;", "([{<", ")]}>", "!#$%&*+?@^|~"),
)
_CLASS_INDEXES = {character: index for index, members in enumerate(_CHARACTER_CLASSES) for character in members}
# For a character of the row's class followed by one of the column's: how many times as likely the pair is in a random
# password as in the tokens of Python's standard library, as a base-2 logarithm of at most 5.
_PAIR_WEIGHTS = (
    (2, 4, 3, -1, 1, 1, 1, 5),
    (4, 1, 2, -1, 2, 4, 3, 5),
    (0, 3, -2, 0, 0, 3, 0, 5),
    (-1, 2, 2, -1, 4, 3, 3, 5),
    (0, 1, 0, -1, -1, -1, -1, 2),
    (-1, 2, 1, 0, 2, 1, -2, 3),
    (4, 5, 5, -1, -3, -1, -2, 1),
    (0, 1, 2, 0, 0, -1, 0, -1),
)
_COMMON_PAIR_WEIGHTS = {pair: -3 if pair.islower() else -2 if pair.isupper() else -1 for pair in _COMMON_PAIRS}
_MIN_TOKEN_LENGTH = 16
_MIN_PASSWORD_LENGTH = 12
_MAX_SCORED_LENGTH = 100
_MAX_RANDOM_SCORE = 0.45

_RUN = compile_lazily(r"[A-Za-z0-9]+")
_WORD = compile_lazily(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A commit id, digest, number, timestamp or part of a UUID.
_NUMERIC_RUN = compile_lazily(r"[gv]?(?:[0-9a-f]+|[0-9A-F]+)|0x[0-9a-fA-F]+|[\dTZ]+")
_TOKEN = compile_lazily(rf"(?:\\[nrt])?+(?P<token>[A-Za-z0-9+/_-]{{{_MIN_TOKEN_LENGTH},}}={{0,2}})")
_PUBLIC_TOKEN = compile_lazily(
    r"sha(?:1|256|384|512)-|AAAA[BCE]\w{3,12}(?:zaC1|Sh|NoYT)"  # integrity digest, SSH public key
    r"|(?:(?:srv)?toolu|msg|call|req|resp|rs|fc|chatcmpl|thread|run|asst|ses|prt)[_-]"  # ids in agents' transcripts
    r"|(?:[a-z]+_)?0[0-9A-HJKMNP-TV-Z]{25}$"  # ULID
    r"|[A-Z]{1,5}_kw[A-Z]{2}|(?:/private)?/var/folders/"  # GitHub node id, macOS temporary directory
)
_DIGEST_LABELS = ("SHA256:", "sha256:", "sha256=", "h1:")
_READABLE_PREFIX = compile_lazily(r"/?(?:[a-z][a-z_-]{2,}/)*")
# Printable ASCII without quotes and backslashes, between whitespace or quotes.
_SYMBOL_TOKEN = compile_lazily(rf"""(?<![^\s"'`])[!#-&(-\[\]-_a-~]{{{_MIN_PASSWORD_LENGTH},128}}(?![^\s"'`])""")
_LABEL = compile_lazily(r"[A-Za-z_-]{4,60}[=:]")
_PASSWORD_SYMBOL = compile_lazily(r"[^\w./-].*[^.,:;)*]|[!#$%^&?~@+|]$")
# Regular expressions, date formats, variables, markup, and text that is already redacted.
_CODE_SYNTAX = compile_lazily(
    r"""[\s\\"'`]|a-z|A-Z|0-9|://|%[YmdHMS]\W?%|\[secret]|\[email]|\$\{\w+\}|</\w+>|/\*/|-XX:"""
    r"|(?i:ctrl|cmd|alt)\+|\.\.\.$|\]\([\w-]+\.md|=\$\([a-z]|@\d+\.\d|\w\^?\.\.\w{7}|[0-9A-F]{4}-[0-9A-F]{12}|%2F"
)
# Names that are made of words and acronyms, with the punctuation of prose or Markdown, as in `**DynamoDB**:`.
_DECORATED_NAME = compile_lazily(
    r"[*(\[]{0,3}(?=.*[a-z]{2})(?:(?>[A-Z]{0,4}[a-z]{2,}|[A-Z][a-z](?=[A-Z][a-z]{2}))(?:[A-Z]{1,4}+)?\d{0,3}+(?:[/|(-]|::)?){1,8}"
    r"[*)\]:,.]{0,4}"
)


@functools.lru_cache(maxsize=64)
def get_word_score(text: str) -> float:
    """Return the share of common pairs in `text`: about 0.2 if it is random, and above 0.7 for words."""
    common_count = pair_count = 0
    for run in _RUN.findall(text, 0, _MAX_SCORED_LENGTH):
        pairs = [pair for pair in map("".join, itertools.pairwise(run)) if not pair.isdigit()]
        # The boundary before a capitalized word is no evidence either way.
        boundary_count = sum(len(word) > 3 and word.istitle() for word in _WORD.findall(run)[1:])
        common_count += sum(pair in _COMMON_PAIRS for pair in pairs)
        pair_count += len(pairs) - boundary_count
    return common_count / pair_count if pair_count > 0 else 1.0


def is_random(text: str) -> bool:
    """Return whether `text`, apart from its numbers and hexadecimal runs, is long and unlike words."""
    runs = [run for run in _RUN.findall(text) if not _NUMERIC_RUN.fullmatch(run)]
    characters = "".join(runs)
    if len(characters) < _MIN_TOKEN_LENGTH or max(map(len, runs)) < 8 or len(set(characters)) < 8:
        return False
    if (characters.islower() or characters.isupper()) and max(map(len, runs)) < _MIN_TOKEN_LENGTH:
        return False
    # Words rarely alternate with digits or change case as often as this.
    is_fragmented = len(_WORD.findall(" ".join(runs))) * 3 > len(characters)
    return get_word_score(" ".join(runs)) < _MAX_RANDOM_SCORE + 0.15 * is_fragmented or (
        len(runs) == 1 and get_randomness(characters) >= 12
    )


def get_randomness(text: str) -> int:
    """Return the base-2 logarithm of the odds that `text` is a random password, and not a word or code."""
    return sum(
        _COMMON_PAIR_WEIGHTS.get(first + second) or _PAIR_WEIGHTS[_CLASS_INDEXES[first]][_CLASS_INDEXES[second]]
        for first, second in itertools.pairwise(text[:_MAX_SCORED_LENGTH])
        if first in _CLASS_INDEXES and second in _CLASS_INDEXES
    )


def find_random_tokens(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each random-looking token in `text`, except digests and well-known ids."""
    for match in _TOKEN.finditer(text):
        token, start = match["token"], match.start("token")
        if _PUBLIC_TOKEN.match(token) or text.endswith(_DIGEST_LABELS, 0, start):
            continue
        directory = _READABLE_PREFIX.match(token)
        offset = directory.end() if directory and directory.end() > 1 else 0
        if is_random(token[offset:]):
            yield start + offset, match.end()
        else:
            yield from ((start + run.start(), start + run.end()) for run in _RUN.finditer(token) if is_random(run[0]))
    for match in _SYMBOL_TOKEN.finditer(text):
        offset = get_label_length(match[0])
        token = match[0][offset:]
        if len(token) >= _MIN_PASSWORD_LENGTH and _PASSWORD_SYMBOL.search(token) and is_generated_password(token):
            yield match.start() + offset, match.end()


def get_label_length(token: str) -> int:
    """Return the length of a readable `NAME=` or `NAME:` at the start of `token`, or 0."""
    label = _LABEL.match(token)
    return label.end() if label and (get_word_score(label[0]) > 0.9 or classify_name(label[0])) else 0


def is_generated_password(token: str) -> bool:
    """Return whether the characters of `token` follow each other as they do in a random password."""
    if len(set(token)) < 7 or not token.isascii() or token.startswith(_DIGEST_LABELS):
        return False
    if _CODE_SYNTAX.search(token) or _PUBLIC_TOKEN.match(token) or _DECORATED_NAME.fullmatch(token):
        return False
    is_mixed_case = token not in (token.lower(), token.upper())
    if not is_mixed_case and not (_PASSWORD_SYMBOL.search(token) and any(map(str.isalpha, token))):
        return False
    return get_randomness(token) >= (3 if is_mixed_case else 16)


# Every name that `classify_name` accepts contains one of these.
KEYWORD = compile_lazily(
    r"pass|pw|psk|pin|secret|token|key|cred|auth|jwt|pat|salt|pepper|sess|sid|otp|mnemonic|seed|cookies?"
)


class NameKind(Enum):
    # A person may have chosen the value, so even a plain word is secret.
    PASSWORD = "a password"
    TOKEN = "a secret"
    # Often not a secret, as in `key` or `session`. The value must look generated.
    AMBIGUOUS = "a key"


_PASSWORD_WORD = compile_lazily(
    r"\w*pass(?:word|wd|wort|phrase|code)|(?:db|pg|ssh|key|store|require|root|admin|user|smtp|ftp|mysql)?(?:pass|pwd?)"
    r"|psk|masterauth|mnemonic|pincode"
)
_KEY_QUALIFIER = (
    r"api|access|secret|private|priv|signing|encryption|encrypt|crypto|master|license|licence|client|app|application"
    r"|auth|account|subscription|hmac|session|admin|deploy|service|shared|consumer|aes|jwt|webhook|recovery|role"
)
_TOKEN_WORD = compile_lazily(rf"\w*(?:secret|token)|credentials?|creds|jwt|(?:{_KEY_QUALIFIER})keys?")
_AMBIGUOUS_WORD = compile_lazily(
    r"keys?|secrets|tokens|passwords|o?auth|pat|salt|pepper|session|\w*sess(?:ion)?id|sid|t?otp|seed|cookie"
)
# After the secret word, these name a property of the secret.
_METADATA_WORD = compile_lazily(
    r"(?:file|filename|path|dir|directory|url|uri|endpoint|name|id|type|kind|length|len|limit|count|size|ttl"
    r"|expiry|expire"
    r"|expiration|timeout|lifetime|policy|field|label|header|prefix|var|variable|ref|arn|version|enabled|required|stdin"
    r"|usage|budget|cost|rate|format|mode|method|provider|manager|store|error|input|prompt|hint|pattern|regex|command"
    r"|cmd|helper|source|algorithm|at|min|max|scope|reset|strength|validator"
    r"|service|config|index|through|py|j|t|go|md)s?"
)
# Before the secret word, these show that it has another meaning.
_PUBLIC_QUALIFIER = compile_lazily(
    r"public|pub|publishable|cache|sort|primary|foreign|partition|idempotency|row|object|routing|max|min|num|total"
    r"|is|has|first|second|one|two|single|multi|render|eos|bos|pad|cancellation|design"
)


@functools.lru_cache(maxsize=4096)
def classify_name(name: str) -> NameKind | None:
    words = [word.lower() for word in _WORD.findall(name)]
    for index in reversed(range(len(words))):
        word, previous = words[index], words[index - 1] if index else ""
        if kind := _classify_word(word, previous, is_constant=name.isupper()):
            return None if _PUBLIC_QUALIFIER.fullmatch(previous) else kind
        if _METADATA_WORD.fullmatch(word) and f"{previous} {word}" != "session id":
            return None
    return None


def _classify_word(word: str, previous: str, *, is_constant: bool) -> NameKind | None:
    if _PASSWORD_WORD.fullmatch(word) or (word == "pin" and (previous or is_constant)):
        return NameKind.PASSWORD
    if _TOKEN_WORD.fullmatch(word) or (word == "key" and _TOKEN_WORD.fullmatch(previous + word)):
        return NameKind.TOKEN
    return NameKind.AMBIGUOUS if _AMBIGUOUS_WORD.fullmatch(word) else None


MAX_VALUE_LENGTH = 1024


class Span(NamedTuple):
    start: int
    end: int
    # What was found, for messages. It never contains the value.
    description: str
    # True if the value is almost certainly a real secret, and not an example.
    is_certain: bool


class Value(NamedTuple):
    start: int
    text: str
    is_quoted: bool

    @property
    def end(self) -> int:
        return self.start + len(self.text)


_QUOTED = compile_lazily(
    r"""(?:[bruf@](?=["']))?(?P<quote>"{3}|'{3}|\\{0,3}["'`])(?P<value>(?:\\.|[^\n])*?)(?P=quote)"""
    r"""(?=[,;:.)\]}/>?!*`]*(?:\s|$|\\[nr"]|["'<{\[])|\.\w+\(|[,;&)] ?\w+[=:])|“(?P<curly>[^\n”]*)”"""
)
_UNQUOTED = compile_lazily(
    r"\$?\{\{[^\n{}]{1,200}\}\}(?!\w)|\$\([a-z]{2,} [^\n]{1,200}\)|<[A-Za-z][a-z -]{2,60}>(?!\w)|\S+"
)
# A simple value, followed by punctuation that belongs to the surrounding text.
_BEFORE_PUNCTUATION = compile_lazily(
    r"""(?:\[secret]|\$\{\w+\}|[\w+/=$@!.-]*[\w+/=!])"""
    r"""(?=(?:[.,;:]|[)}\]]?[,;]?|\\?["'`][.,;:)\]}*"]*)$|,\\?"\w+\\?":|\\n(?:[A-Z_]{3,}=|$))"""
)
_VARIABLE = r"(?:[A-Z][A-Z0-9_]*|[a-z][a-z_]*\d?|[a-z]{2,}(?:[A-Z][a-z]{2,})+|(?:[A-Z][a-z]{2,})+|\d)"
_REFERENCE = compile_lazily(
    rf"(?:\$(?:env:)?{_VARIABLE}(?:\.[a-z_]+)*|\$?\{{{_VARIABLE}(?:[.:]{_VARIABLE})*(?::?[-?][\w -]*)?\}}|%{_VARIABLE}%"
    r"|[$#]?\{\{.*\}\}|\$\{(?:process|env|this|secrets|var)\..*\}|\$\((?:[a-z]{2,} .*|[A-Z_]+|[a-z_]+)\)|<%.*%>"
    r"|<(?:[A-Za-z][a-z0-9 _./-]*|[A-Z0-9 _-]+)>|\[(?:[a-z _-]+|[A-Z _-]+)\]|%(?:\(\w+\))?[sqvdw]|\{\}|\[\]"
    r"|\([0-9a-f]{8}\)"  # the tag of a redacted source
    r"|(?:your|YOUR)[_-][A-Za-z_-]+|\\\$\{[\w.]+\}|(?:op|vault|secret|arn:aws)[:/][\w:/ .-]+"
    r"|[\w-]{0,12}(?:\.\.\.|…|\*{3,})|[xX*•._-]+|\W{1,3})"
    r"""[.,;:)\]}"'`\\]*"""
)
_KEYWORD = compile_lazily(
    r"(?i)(?:true|false|yes|no|on|off|none|null|nil|undefined|str|string|bytes|int|bool|boolean|number|text|any|object"
    r"|required|optional|password|secretstr|await|new|async|function|lambda"
    r"|read|write|inherit|include|omit|same-origin)"
    r"[\]\[?!.,;:)}|]*"
)
_CODE = compile_lazily(
    r"[&*!(\[{]{0,2}(?:[A-Za-z_$][A-Za-z_]*+(?:\d{1,3}[A-Za-z_]*+)?)"
    r"""(?:(?:\??\.|::|->)[A-Za-z_]|[(\[<](?=$|[\w"'`$\\)\]{(]))[\w.,;:=?!/$&*|{}()<>\[\]"'`\\-]*"""
)
_PATH = compile_lazily(
    r"(?:~|\.{1,2}|\$\w+|\$\{\w+\})?(?:/[\w.@-]+)+/?|[a-z]+://[^\s@]+|[\w/-]+\.(?:pem|key|json|txt|ya?ml|env)"
)
_EXAMPLE = compile_lazily(
    r"(?i)example|sample|placeholder|change[_-]?(?:me|this|it)|replace|your|dummy|fake|mock|redacted|x{4}|\.\.\.|\*\*\*"
    r"|(?<![a-z])(?:test|demo|foo|here|todo)(?![a-z])|\$\{[a-z_]{3}|\{\{[ .]|<[a-z_ -]{3,}>|^\$(?-i:[A-Z_]{4})"
)
_DATE_OR_VERSION = compile_lazily(r"v?[\d.:+-]+(?:T[\d.:+-]+Z?)?")
_TECHNICAL_TERM = compile_lazily(
    r"(?i)(?:base|sha|md|utf|aes|rsa|argon|pbkdf|oauth|auth|[her]s|ed|x|int|ec|v)-?\d+|k8s|s3\b|2fa|\d+\+?-(?=[a-z]{3})"
)
_TEXTBOOK_VALUE = compile_lazily(
    r"(?i)p[a@][s$]{2}(?:w[o0]r?d|\d)|12345|abc123|abcdef|(?:test|admin|key)[_-]?\d"
    r"|^(?-i:[a-z_-]*|[A-Z_]*)(?:secret|token)"
)


def read_value(text: str, index: int, limit: int | None = None) -> Value | None:
    """Return the quoted or whitespace-delimited value that starts at `index` and ends before `limit`."""
    end = min(index + MAX_VALUE_LENGTH, len(text) if limit is None else limit)
    if quoted := _QUOTED.match(text, index, end):
        group = "curly" if quoted["value"] is None else "value"
        return Value(quoted.start(group), quoted[group], True)
    if unquoted := _UNQUOTED.match(text, index, end):
        return Value(index, (_BEFORE_PUNCTUATION.match(unquoted[0]) or unquoted)[0], False)
    return None


def is_literal(value: Value) -> bool:
    """Return False if `value` is empty, a variable, a placeholder, a keyword, a path or an expression."""
    text = value.text
    if not text.strip() or text.startswith("[secret]") or _REFERENCE.fullmatch(text) or _KEYWORD.fullmatch(text):
        return False
    if is_generated_password(text):
        return True
    if _PATH.fullmatch(text) and (text.islower() or get_word_score(text) > 0.7):
        return False
    code = None if value.is_quoted else _CODE.fullmatch(text)
    return not (code and get_word_score(text) > 0.62 and not re.search(r"\d[A-Za-z]+\d|\d{2}[!?*$]?$", text))


def is_example(text: str) -> bool:
    return bool(_EXAMPLE.search(text)) or len(set(text)) < 5


def is_plausible_secret(text: str) -> bool:
    """Return whether the literal `text` is too complex to be a word, a name or an example from documentation."""
    if len(text) < 7 or not text.isascii() or " " in text or is_example(text) or _DATE_OR_VERSION.fullmatch(text):
        return False
    score = get_word_score(text)
    if _TEXTBOOK_VALUE.search(text) and (len(text) < 24 or score > 0.6):
        return False
    without_terms = _TECHNICAL_TERM.sub("", text) if score > 0.5 else text
    has_digit_and_letter = any(map(str.isdigit, without_terms)) and any(map(str.isalpha, text))
    has_inner_symbol = bool(re.search(r"[!@#%^&*]\w", text[1:]))
    return has_digit_and_letter or has_inner_symbol or (len(text) >= 12 and score < 0.5)
