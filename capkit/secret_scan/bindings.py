"""Values bound to a secret-like name, in any syntax: assignments, markup, calls, flags, tables and prose."""

import re
import string
from collections.abc import Iterator

from capkit.secret_scan.values import (
    KEYWORD,
    MAX_VALUE_LENGTH,
    NameKind,
    Span,
    Value,
    classify_name,
    compile_lazily,
    get_label_length,
    get_word_score,
    is_generated_password,
    is_literal,
    is_plausible_secret,
    read_value,
)

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_MAX_NAME_LENGTH = 80
# Ambiguous names under which a short value is still a credential.
_CREDENTIAL_NAMES = ("auth", "x-auth", "passwords", "secrets", "cookies")
_AUTH_NAME = compile_lazily(r"(?i)(?:[\w.-]*[_.-])?auth")
_AUTH_METHOD = compile_lazily(
    r"(?i)auth|basic|bearer|digest|token|session|cookie|api[_-]?key|kerberos|ldap|saml|oidc|openid|ntlm|mtls|scram"
    r"|anonymous|custom|github|google|\d+\.\d+"
)
_NAME_SUFFIX = compile_lazily(r"(?:[\w.-]{0,80}\w)?", re.ASCII)
_QUOTE = r"""\\{0,3}["'`]"""
_NEWLINE = r"(?:\r?\n|\\n)[ \t]{0,40}"
# What separates a name from its value. Every alternative that matches is tried in order, until one gives a secret.
_SEPARATORS = {
    "sibling": rf"""(?:{_QUOTE})?,?(?:{_NEWLINE}| ?)(?:{_QUOTE})?(?i:value)(?:{_QUOTE})? ?[:=] ?""",
    "typed": r"(?:\??: ?[\w\[\]&.| ]{1,30}?| string|\[\d*\]) ?= ?",
    "assignment": rf"(?:{_QUOTE})?\]?(?:\*\*)?[ \t]{{0,40}}"
    r"(?::=|=>|<-|->(?= )|[=!]==?(?= )|(?:\?|\|\|)=|=|：|:(?:\*\*(?= ))?)[ \t]{0,40}",
    "block": rf"(?:{_QUOTE})? ?(?:[:=]| is:?)[ \t]?(?:[|>][+-]?|[(\[\\]|```)?"
    rf"(?:{_NEWLINE}){{1,2}}(?:```\w*{_NEWLINE}|- )?",
    "element": r"(?: [^\n<>]{0,120})?>\s{0,40}(?:<!\[CDATA\[)?(?=[^\n]{1,300}?\s{0,40}</)",
    "argument": rf"(?:{_QUOTE} ?, ?(?:default=)?|\(|(?:{_QUOTE}[)\]])? (?:\|\||\?\?|or) )(?={_QUOTE})",
    "cell": r"[`*]{0,2} {0,40}\| {0,40}(?=\S+ {0,40}\|)",
    "prose": rf"(?:{_QUOTE})?(?: (?:for|of|on|to|in|at)(?: [\w.@/'-]{{1,40}}){{1,5}}?)?"
    r"(?: (?:is|was|are|to|as|(?:should|will|must) be)(?: (?:now|still|just|set to|changed to|reset to))?:?"
    r"|:| [-–—]|'s) ",
    "space": rf"(?:{_QUOTE})?[ \t]{{1,40}}",
    # A method that is called on the named field, as in `get("[name=password]").type("`.
    "method": rf"""[\]"'`]{{1,3}}\)\.(?:type|fill|send_?[kK]eys|set[A-Z]\w{{1,9}})\((?={_QUOTE})""",
    # A later attribute or option of the named item, as in `--name password --type SecureString --value`.
    "attribute": r"""["']?(?: \{\s{1,40}(?:\w{1,20} {0,20}= [^\n]{1,200}\s{1,40}){0,4}?default {0,20}= (?=")"""
    r"|(?: --[\w-]{1,40}(?: [^\s-]\S{0,80})?){0,4}? --value[ =])",
    # Any other markup or brackets, as in `"password" { default = "` and `Password</key><string>`.
    "nested": r"(?:[ \t:=,>(\[{]|&quot;|%3[AD]|%22|</?\w{1,12}>"
    r"|(?:default|value)(?= ?=)|(?<=\w)[\"']|[\"']\w{1,30}[\"']:){1,12}+",
}
_SEPARATOR_PATTERNS = {syntax: compile_lazily(pattern) for syntax, pattern in _SEPARATORS.items()}
_ELEMENT_END = compile_lazily(r"(?:\]\]>)?\s{0,40}</[\w:.-]+>")
_NESTED_END = compile_lazily(r"</|&quot;|%2[26]|\s")
_NEXT_PARAMETER = {
    "?": compile_lazily(r"""&[\w.%\[\]-]+=|["'`<>\s]"""),
    ";": compile_lazily(r""";(?: ?[A-Za-z][A-Za-z ]{2,30}=|["'`]|(?!\S))"""),
}
_LINE_END = compile_lazily(r"[ \t\r]*(?:$| #)", re.MULTILINE)
_LINE_PREFIX = compile_lazily(r"[ \t]*(?:- |export )?")
_PASSPHRASE = compile_lazily(r"[a-z0-9]+(?: [a-z0-9]+){1,23}(?=[ \t\r]*$)", re.MULTILINE)
_PLAIN_WORDS = compile_lazily(r"[(*_]*[^\W\d_]+(?:['’/_-][^\W\d_]+)*[*_.,:;!?)]*")
_IRREGULAR_CASE = compile_lazily(r"[a-z][A-Z][a-z]?[A-Z][a-z]|(?<![A-Za-z])[a-z][A-Z]|[a-z][A-Z](?![A-Za-z])")
_PURPOSE_CLAUSE = compile_lazily(r" (?:to|as) $")
_ASSIGNING_VERB = compile_lazily(r"(?i)\b(?:set|changed?|updated?|(?:was|is|I|we) reset)\b")
# A commit id, issue key, file name, call or phrase.
_IDENTIFIER = compile_lazily(
    r"[0-9a-f]{7,12}|[0-9a-f]{40}|[A-Z]+-\d+|[(`]*[\w/-]+\.[a-z]{1,4}\b.*|\w+[({=].*|[a-z]+\d\b.*|[a-zA-Z_/-]+"
)
_VALUE_BEFORE_NAME = compile_lazily(
    r"(?<!\S)[\"'`]?(\S+?)[\"'`]? (?:is|was|as) (?:the|my|our|your|its)(?: [a-z]+){0,2} $"
)
_UUID = compile_lazily(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_NEARBY_DISTANCE = 100
_CREDENTIAL_CONTEXT = compile_lazily(
    r"passw|passphrase|secret(?!\])|cred(?:s|ential)|log ?in\b|sign ?in\b|connect(?:ion)?\(|auth(?![oe])|authenticat"
    r"""|_user\b|user(?:name)?[ =:]|\s-u |["'](?:admin|root)["']|\badmin ?[/:]"""
    r"|keychain|keystore|\bjwt\.|hmac|[ne]crypt|\bsnmp"
)
_NEARBY_TOKEN = compile_lazily(r"""(?<![^\s"'`])[^\s"'`\\]{8,64}(?![^\s"'`])""")
# Letters, digits and a symbol that code seldom joins with them, as in `Summer2024!`.
_CHOSEN_PASSWORD = compile_lazily(r"(?=.*[A-Za-z]{2})(?=.*\d)(?=.*\w[!#$%&*@^](?:\w|$))(?!.*[@#][\d.]+$)[\w!#$%&*@^]+")
# A path, file name or version.
_PUBLIC_REFERENCE = compile_lazily(
    r"\W{0,2}(?:[\w-]+(?:[./][\w-]+)*\.[a-z]{2,4}|[A-Za-z]{3,}(?:[/_.-][A-Za-z]{2,})+)\W{0,2}"
)
# Words that describe a secret, as in "the password is wrong".
_DESCRIPTIVE_WORD = compile_lazily(
    r"(?i)\w{2,}(?:ed|ing|ly|ble|ive|ful|less|ent|ant|ous|tion|ory|ary)"
    r"|a|an|the|this|that|these|it|its|your|my|our|their"
    r"|in|on|at|of|to|for|from|with|by|as|via|and|or|but|if|when|what|where|which|not|never|always|also|only|still|now"
    r"|too|very|so|just|already|be|is|are|was|use|see|ask|do|must|should|can"
    r"|will|has|have|set|unset|sent|kept|held|shown"
    r"|hidden|known|unknown|given|written|chosen|taken|stolen|lost|found|reset|wrong|right|(?:in)?correct|(?:in)?valid"
    r"|empty|blank|weak|strong|long|short|(?:in)?secure|(?:un)?safe|good|bad|fine|ok|same|old|plain|plaintext|secret"
    r"|private|public|there|here|one|all|each|every|some|more|less|part|default|random|unique|enough|minimum|hash|log"
    r"|get|make|check|store|enter|run|access|user|value|like|about|under|inside|being|me|you|them|us|out|up|gone|stale"
)


def find_bound_values(text: str, lowercase: str) -> Iterator[Span]:
    index = 0
    while keyword := KEYWORD.search(lowercase, index):
        prefix = text[max(keyword.start() - _MAX_NAME_LENGTH, 0) : keyword.start()]
        start = keyword.start() - len(prefix) + len(prefix.rstrip(_NAME_CHARACTERS))
        index = (_NAME_SUFFIX.match(text, keyword.end()) or keyword).end()
        name = text[start:index]
        if name.lower() == "key":
            # "API key" in prose.
            name = f"{text[max(start - 14, 0) : start].removesuffix(' ').rpartition(' ')[2]} key"
        if (kind := classify_name(name)) and (span := _find_bound_value(text, start, index, kind)):
            yield span
            index = span.end
        elif kind in (NameKind.PASSWORD, NameKind.TOKEN) and text[start - 1 : start] == " ":
            yield from _find_preceding_value(text, start, kind)


def find_nearby_values(text: str, lowercase: str) -> Iterator[Span]:
    """Yield the password-like tokens near a secret-like name or a login, whatever syntax connects the two."""
    scanned_end = 0
    for context in _CREDENTIAL_CONTEXT.finditer(lowercase):
        line_start = max(context.start() - _NEARBY_DISTANCE, text.rfind("\n", scanned_end, context.start()))
        for token in _NEARBY_TOKEN.finditer(text, max(line_start, scanned_end), context.end() + 2 * _NEARBY_DISTANCE):
            if token.start() > context.end() + _NEARBY_DISTANCE:
                break
            start = token.start() + get_label_length(token[0])
            if _is_password_like(text[start : token.end()]) and not KEYWORD.match(lowercase, start):
                yield Span(start, token.end(), NameKind.PASSWORD.value, False)
        scanned_end = context.end() + _NEARBY_DISTANCE


def _is_password_like(token: str) -> bool:
    is_chosen = _CHOSEN_PASSWORD.fullmatch(token) and is_plausible_secret(token)
    return bool(is_chosen or (is_generated_password(token) and not _PUBLIC_REFERENCE.fullmatch(token)))


def _find_preceding_value(text: str, name_start: int, kind: NameKind) -> Iterator[Span]:
    """Yield the value in a sentence such as "use VALUE as the password"."""
    match = _VALUE_BEFORE_NAME.search(text, max(name_start - 120, 0), name_start)
    if match and is_literal(Value(0, match[1], False)) and _is_standalone_secret(match[1]):
        yield Span(*match.span(1), kind.value, False)


def is_secret_member(key: str, content: str) -> bool:
    """Return whether `content` is a secret because it is the value of `key` in a JSON object."""
    kind, value = classify_name(key), Value(0, content, True)
    return bool(kind and is_literal(value) and _is_secret(content, key, kind, value, "assignment", is_explicit=False))


def _find_bound_value(text: str, name_start: int, name_end: int, kind: NameKind) -> Span | None:
    name = text[name_start:name_end]
    # The redaction marker, and the result line of a test runner.
    if text.startswith("[secret]", name_start - 1) or text.startswith("PASS: ", name_start):
        return None
    for syntax, pattern in _SEPARATOR_PATTERNS.items():
        separator = pattern.match(text, name_end)
        value = separator and _read_bound_value(text, name_start, separator.end(), syntax)
        if not separator or not value or not is_literal(value):
            continue
        if (
            syntax == "assignment"
            and kind is NameKind.PASSWORD
            and (end := _find_passphrase_end(text, name_start, value))
        ):
            return Span(value.start, end, kind.value, False)
        is_explicit = separator[0] == "=" or (syntax == "space" and name.startswith("-"))
        if _is_secret(text, name, kind, value, syntax, is_explicit=is_explicit):
            is_certain = is_plausible_secret(value.text) and _is_reliable(name, kind, value, syntax)
            return Span(value.start, value.end, kind.value, is_certain)
    return None


def _read_bound_value(text: str, name_start: int, index: int, syntax: str) -> Value | None:
    if syntax == "element":
        closing_tag = _ELEMENT_END.search(text, index, index + MAX_VALUE_LENGTH)
        is_leaf = closing_tag and not re.match(r"<[\w:]+[ >/]", text[index : index + 40])
        is_opening_tag = "<" in text[max(name_start - 12, 0) : name_start].rpartition(">")[2].replace("</", "")
        return (
            Value(index, text[index : closing_tag.start()], True)
            if closing_tag and is_leaf and is_opening_tag
            else None
        )
    if syntax == "nested" and (terminator := _NESTED_END.search(text, index, index + 200)) and terminator[0].strip():
        return read_value(text, index, terminator.start())
    value = read_value(text, index)
    delimiter = _NEXT_PARAMETER.get(text[name_start - 1 : name_start].replace("&", "?").replace("#", "?"))
    if value and delimiter and not value.is_quoted and (following := delimiter.search(text, index, value.end + 32)):
        return read_value(text, index, following.start())
    return value


def _is_secret(text: str, name: str, kind: NameKind, value: Value, syntax: str, *, is_explicit: bool) -> bool:
    """`is_explicit` is true for `NAME=value` and `--name value`, where the value cannot be prose."""
    content = value.text
    if kind is not NameKind.AMBIGUOUS and _is_password_like(content):
        return True
    if syntax == "nested":
        is_unambiguous = kind is not NameKind.AMBIGUOUS or name.lower() in _CREDENTIAL_NAMES
        return is_unambiguous and _is_standalone_secret(content)
    if kind is NameKind.AMBIGUOUS:
        return _is_generated_key(name, content, syntax) or _is_auth_value(text, name, value, syntax)
    if len(content) < 3 or (syntax == "space" and re.match(r"--?[a-z-]+(?:=|$)", content)):
        return False
    if syntax == "block" and not _LINE_END.match(text, value.end + 1) and not _LINE_END.match(text, value.end):
        return False
    if syntax == "block" and text.startswith(":", value.end) and content.isidentifier():
        return False
    if name.lower() == "pass" and syntax in ("block", "cell", "space") and not is_plausible_secret(content):
        return False
    is_password = kind is NameKind.PASSWORD and name.lower() not in ("pass", "pwd")
    is_assignment = syntax in ("sibling", "typed", "assignment", "element", "method", "attribute") or (
        syntax == "argument" and (name.isupper() or "." in name)
    )
    if value.is_quoted and is_assignment:
        return True
    if not _is_plain_text(content):
        if is_assignment or is_explicit or syntax == "block":
            return is_password or not content.replace(",", "").replace(".", "").isdigit() or len(content) >= 8
        return _is_complex(content, 6 if is_password else 8) or (is_password and content.isdigit())
    return _is_secret_word(text, name, value, syntax, is_password=is_password, is_explicit=is_explicit)


def _is_auth_value(text: str, name: str, value: Value, syntax: str) -> bool:
    """Return whether `value` is assigned to a name such as `auth` or `REDIS_AUTH`, and is no authentication method."""
    is_assignment = syntax == "assignment" or (syntax == "space" and name.isupper())
    if not is_assignment or not _AUTH_NAME.fullmatch(name) or len(value.text) < 6:
        return False
    if _AUTH_METHOD.search(value.text) or _DESCRIPTIVE_WORD.fullmatch(value.text):
        return False
    return value.is_quoted or _is_complex(value.text, 6) or bool(_LINE_END.match(text, value.end))


def _is_secret_word(text: str, name: str, value: Value, syntax: str, *, is_password: bool, is_explicit: bool) -> bool:
    """Decide for a value that consists of words, and so may be prose or a variable."""
    content = value.text
    if is_explicit and (name.isupper() or name.startswith("-")):
        return name.isupper() or not (content.isupper() or _DESCRIPTIVE_WORD.fullmatch(content))
    is_variable = content.isidentifier() and (classify_name(content) or text.startswith((",", ")", ";"), value.end))
    if (is_variable and syntax != "prose") or (
        _DESCRIPTIVE_WORD.fullmatch(content.strip("(*_.,:;!?)")) and not is_explicit
    ):
        return False
    if syntax in ("assignment", "block", "typed", "sibling"):
        return is_password or is_explicit or bool(_LINE_END.match(text, value.end))
    if syntax == "prose" and _PURPOSE_CLAUSE.search(text, max(value.start - 4, 0), value.start):
        return (
            is_password
            and "-" not in name
            and bool(_ASSIGNING_VERB.search(text, max(value.start - 60, 0), value.start))
        )
    return is_password and (syntax == "prose" or (syntax == "space" and (value.is_quoted or name.isupper())))


def _is_plain_text(content: str) -> bool:
    is_regular_case = not _IRREGULAR_CASE.search(content)
    return (
        bool(_PLAIN_WORDS.fullmatch(content))
        and is_regular_case
        and (len(content) <= 8 or get_word_score(content) >= 0.5)
    )


def _is_complex(content: str, min_length: int) -> bool:
    """Return whether `content` stands out from prose and code, which is required where no operator binds it."""
    if len(content) < min_length or not content.isascii() or " " in content:
        return False
    is_irregular = re.search(r"\d|[!@#$%^&*~|]\w", content.strip("*")) or _IRREGULAR_CASE.search(content)
    has_symbols = len(set(re.findall(r"[^\w./`*()-]", content[:-1]))) >= 3
    return any(map(str.isalpha, content)) and bool(is_irregular or has_symbols or get_word_score(content) < 0.5)


def _is_standalone_secret(content: str) -> bool:
    """Return whether `content` is a secret where it is only near a secret-like name, and may be any reference."""
    return is_plausible_secret(content) and not _IDENTIFIER.fullmatch(content) and not _UUID.fullmatch(content)


def _is_generated_key(name: str, content: str, syntax: str) -> bool:
    is_constant = name.isupper() and syntax == "assignment"
    if _UUID.fullmatch(content):
        return "key" in name.lower() and is_constant
    if syntax in ("space", "cell", "argument") and not name.startswith("-"):
        return False
    is_hexadecimal = all(character in string.hexdigits for character in content)
    if is_constant:
        return _is_complex(content, 8)
    return _is_complex(content, 16) and (is_hexadecimal or get_word_score(content) < 0.5)


def _is_reliable(name: str, kind: NameKind, value: Value, syntax: str) -> bool:
    """Return whether the binding is unambiguous enough to refuse a file for it."""
    is_generated = len(value.text) >= 16 and get_word_score(value.text) < 0.5
    if kind is NameKind.AMBIGUOUS:
        return is_generated and name.isupper()
    if syntax in ("space", "cell", "argument", "block", "nested") and not name.startswith("-"):
        return is_generated
    return kind is NameKind.PASSWORD or is_generated or len(re.findall(r"\d+", value.text)) >= 2 or name.isupper()


def _find_passphrase_end(text: str, name_start: int, value: Value) -> int | None:
    """Return the end of the line if `value` starts an unquoted passphrase, as in YAML and INI files."""
    prefix = text[max(name_start - 40, 0) : name_start].rpartition("\n")[2]
    words = _PASSPHRASE.match(text, value.start, value.start + MAX_VALUE_LENGTH)
    if not words or text[value.start - 1] == "=" or not _LINE_PREFIX.fullmatch(prefix):
        return None
    is_prose = 2 * sum(bool(_DESCRIPTIVE_WORD.fullmatch(word)) for word in words[0].split()) >= len(words[0].split())
    return None if is_prose else words.end()
