"""Find secrets by pattern: tokens in a vendor's format, and values in a credential position.

`tools/update_secret_rules.py` generates the vendor rules.
"""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from capkit.secret_scan.values import (
    Span,
    Value,
    compile_lazily,
    get_word_score,
    is_example,
    is_literal,
    is_plausible_secret,
    read_value,
)

_MAX_TOKEN_LENGTH = 2048
# The generated rules require a token's exact length. These also match one that was truncated.
_ANY_LENGTH_RULES = {
    "sk-api-key": (["sk-"], r"sk-(?:(?:ant|proj|svcacct|admin|or)-[\w-]{8,}|[A-Za-z0-9]{20,})"),
    "github-token": (["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"], r"\w{20,}"),
    "stripe-key": (["sk_live_", "rk_live_", "whsec_"], r"[a-z_]+_[A-Za-z0-9]{16,}"),
    "prefixed-token": (["xox", "aiza", "ya29.", "glpat-"], r"(?:xox[a-z]-|AIza|ya29\.|glpat-)[\w-]{16,}"),
    "aws-access-key": (["akia", "asia"], r"A[KS]IA[A-Z0-9]{16}"),
    "jwt": (["eyj"], r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"),
    "webhook-url": (
        ["https://"],
        r"https://(?:discord(?:app)?\.com/api/webhooks|hooks\.slack\.com/services)/[\w/-]{20,}",
    ),
}

_HEXADECIMAL = compile_lazily(r"[0-9a-f]+")
_TOKEN_SUFFIX = compile_lazily(r"[\w-]*")


def find_vendor_tokens(text: str, lowercase: str) -> Iterator[Span]:
    prefix_pattern, rules_by_prefix = _load_rules()
    end = 0
    for candidate in prefix_pattern.finditer(lowercase):
        start = candidate.start()
        if start < end:
            continue
        for prefix, name, pattern in rules_by_prefix[lowercase[start : start + 2]]:
            if not lowercase.startswith(prefix, start):
                continue
            match = re.compile(pattern).match(text, start, start + _MAX_TOKEN_LENGTH)
            if (
                match
                and not _HEXADECIMAL.fullmatch(match[0])
                and (any(map(str.isdigit, match[0])) or get_word_score(match[0]) < 0.7)
            ):
                end = (_TOKEN_SUFFIX.match(text, match.end()) or match).end()
                yield Span(start, end, f"a token ({name})", not is_example(text[start + len(prefix) : end]))
                break


@functools.cache
def _load_rules() -> tuple[re.Pattern[str], dict[str, list[tuple[str, str, str]]]]:
    """Return a pattern that finds each prefix, and the rules by the first two characters of their prefix."""
    generated = json.loads(Path(__file__).with_name("vendor_rules.json").read_bytes())["rules"]
    rules = {name: (rule["prefixes"], rule["pattern"]) for name, rule in generated.items()} | _ANY_LENGTH_RULES
    rules_by_prefix: dict[str, list[tuple[str, str, str]]] = {}
    for name, (prefixes, pattern) in rules.items():
        for prefix in prefixes:
            rules_by_prefix.setdefault(prefix[:2], []).append((prefix, name, pattern))
    starts = "|".join(map(re.escape, rules_by_prefix))
    return re.compile(rf"(?:(?<![a-z0-9])|(?<=\\[nrt]))(?=\S{{16}})(?:{starts})"), rules_by_prefix


PRIVATE_KEY = compile_lazily(
    r"-{4,5} ?BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-{4,5}"
    # An excerpt may stop before the closing line.
    r"(?:(?:(?!---- ?BEGIN).){0,20000}?-{4,5} ?END [A-Z0-9 ]{0,50}-{4,5}|(?:(?:\s|\\[rn])+[A-Za-z0-9+/=]{16,})*)",
    re.DOTALL,
)
_KEY_MATERIAL = compile_lazily(r"[A-Za-z0-9+/]{32,}")
_HEADER_SEPARATOR = r"""\\?["']?\]?[ \t]{0,9}(?:=>|[:=,])[ \t]{0,9}\\?["'`]?"""
_COOKIE_HEADER = compile_lazily(
    rf"""(?i)(?:cookies?{_HEADER_SEPARATOR}|\s(?:-b|--cookie)[ =]?["']?)"""
    r"""(?P<cookies>[\w.%-]{1,80}=(?:"[^\s"]+"|[^\s;"'`\\]*)(?:; ?[\w.%-]{1,80}(?:=(?:"[^\s"]+"|[^\s;"'`\\]*))?)*)"""
)
_COOKIE = compile_lazily(r"""(?P<name>[\w.%-]+)(?:="?(?P<value>[^\s;"]*))?""")
_COOKIE_ATTRIBUTES = ("path", "domain", "expires", "max-age", "samesite", "priority")
_ARGUMENTS = r"\b(?:[^\n|;&]|(?<=\\)\n){0,300}?\s"


class _Position(NamedTuple):
    description: str
    # `pattern` is only tried on a text that contains one of these.
    keywords: str
    # Its `value` group is the secret. Without that group, the secret is the value that follows the match.
    pattern: str


_POSITIONS = (
    _Position(
        "a password in a URL",
        "://",
        r"://[^\s/:@]{0,200}:(?!\d+(?:/[a-z@]|[?#][a-z_]+=|[/?#]$))(?P<value>[^\s\"'`]{1,200})@(?=[\w$\[{<])",
    ),
    _Position("a token in a URL", "://", r"://(?P<value>[\w-]{20,200})(?::[\w-]{0,20})?@"),
    _Position("a password in a connection string", "@tcp( @unix(", r"\w:(?P<value>\S{1,100})@(?:tcp|unix)\("),
    _Position(
        "a password in a connection string", "oracle sqlplus", r"(?:oracle:thin:|sqlplus )\w+/(?P<value>\S{1,100})@"
    ),
    _Position(
        "a URL parameter", "=", r"(?i)[?&](?:code|key|sig|[\w-]{0,9}signature|ticket)=(?P<value>[\w%.+/=~-]{12,})"
    ),
    _Position(
        "an Authorization header",
        "authorization",
        rf"(?i)authorization(?:_?header)?{_HEADER_SEPARATOR}"
        r"(?:(?:bearer|basic|token|api-?key|bot|ssws|negotiate|ntlm|oauth|key) +)?+"
        r"(?P<value>(?-i:(?![A-Z]?[a-z-]+\b(?![\w=+/])))[\w.~+/=:-]{6,}+)(?![(\[])",
    ),
    _Position("a bearer token", "bearer", r"(?i)bearer +(?=[\w.~+/-]{0,80}\d)(?P<value>[\w.~+/=-]{12,})"),
    _Position(
        "a password argument",
        "curl http",
        rf"\b(?:curl{_ARGUMENTS}(?:-[a-zA-Z]{{0,4}}[uU]|--(?:proxy-)?user)|https? (?:-a|--auth))[ =]?"
        r"""(?P<quote>["'])?[^\s:]{0,80}:(?P<value>(?(quote)[^\n]{1,200}?(?=(?P=quote))|\S{1,200}))""",
    ),
    _Position(
        "a token argument", "curl", rf"""\bcurl{_ARGUMENTS}(?:-u|--user) ?["']?(?P<value>[\w-]{{16,200}}):["']?(?!\S)"""
    ),
    _Position("a password argument", "mysql mariadb 7z", rf"\b(?:mysql\w*|mariadb[\w-]*|7z){_ARGUMENTS}-p(?=\S)"),
    _Position("a password argument", "mysql", rf"\bmysql\w*{_ARGUMENTS}-p (?=\S{{1,80}}[\d!@#%])"),
    _Position("a password argument", "ssh-keygen", rf"\bssh-keygen{_ARGUMENTS}-[NP] "),
    _Position("a password argument", "openssl", rf"\bopenssl{_ARGUMENTS}-[kK] "),
    _Position("a password argument", "/user:", r"\s/user:\S{1,80} (?!/[a-z]+(?::|\s|$))"),
    _Position("a password argument", "sonar.login", r"sonar\.login="),
    _Position(
        "a password in a credentials pair",
        "log credentials creds",
        r"(?i)\b(?:log ?in|credentials|creds)(?::| with| as| are| is) [\w.@-]{1,80} ?/ ?(?=[^\s/.]{1,80}[\d!@#%])",
    ),
    _Position("a password argument", "lftp", rf"\blftp{_ARGUMENTS}-u ?[^\s,]{{1,80}},"),
    _Position("a password argument", "ipmitool", rf"\bipmitool{_ARGUMENTS}-P ?"),
    _Position("a password argument", "sshpass", r"\bsshpass +-p ?"),
    _Position(
        "a password argument",
        "login mongo",
        rf"\b(?:(?:docker|podman|az|oc|cf|registry|skopeo) login"
        rf"|mongo(?:sh|dump|restore|export|import)?){_ARGUMENTS}-p[ =]",
    ),
    _Position("a password argument", "-cli", rf"\b(?:redis|valkey)-cli{_ARGUMENTS}-a "),
    _Position(
        "a password argument", "sqlcmd bcp zip mosq", rf"\b(?:sqlcmd|bcp|zip|unzip|mosquitto_\w+){_ARGUMENTS}-P ?"
    ),
    _Position("a password argument", "ldap", rf"\bldap[a-z]+{_ARGUMENTS}-w "),
    _Position("a password argument", "smbclient", rf"\bsmbclient{_ARGUMENTS}-U ?[^\s%]{{1,80}}%"),
    _Position("a password argument", "htpasswd", r"\bhtpasswd +-[a-zA-Z]{0,4}b[a-zA-Z]{0,4} +\S{1,200} +\S{1,80} +"),
    _Position("a password argument", "securestring", r"(?i)ConvertTo-SecureString +(?:-String +)?"),
    _Position("a secret argument", "secret", rf"\bsecrets? (?:set|put|create){_ARGUMENTS}(?:-b|--body|--value)[ =]"),
    _Position("a secret argument", "--secret-string", r"--secret-string[ =]"),
    _Position("a token argument", "vault", r"\bvault login +(?=\S{0,80}\d)(?!-)"),
    _Position(
        "a password on standard input",
        "-stdin sudo chpasswd --with-token",
        r"\b(?:echo(?: -n)?|printf(?: \S?%s\S?)?) +"
        r"(?=\S{1,200} *\|[^\n|]{0,200}?(?:--password-stdin|sudo -S|chpasswd|--with-token))",
    ),
    _Position("a password in SQL", "identified", r"(?i)\bidentified (?:with \w+ )?by (?=[\"'])"),
    _Position(
        "a password in a credentials pair",
        "auth credential login",
        r"""(?i)(?:auth ?[=:] ?[(\[]|(?:auth|credentials?|\.login)\() ?["'][^\n"']{1,80}["'], ?(?=["'])""",
    ),
    _Position(
        "a password in a connection call",
        "connect pdo(",
        r"""(?i)(?:connect(?:ion)?|\bPDO)\((?:["'][^\n"']{1,200}["'], ?){2}(?=["'])""",
    ),
    _Position(
        "a password",
        # Each non-ASCII character is a question mark where keywords are searched.
        "? senha passe wachtwoord",
        r"(?i)(?:密[码碼]|口令|パスワード|비밀번호|пароль|contraseña|senha|mot de passe|wachtwoord|hasło|lösenord)"
        r" ?[:=：是为は는] ?(?P<value>[!-~]{6,200})",
    ),
    _Position(
        "a password in .netrc",
        "login",
        r"\b(?:machine\s+\S{1,200}|default)\s+login\s+\S{1,200}\s+password\s+",
    ),
    _Position(
        "a password in .pgpass", ":5432: :6432: :*:", r"(?m)^[\w.*-]+:(?:\d{4,5}|\*):[\w*-]+:[a-z_*][\w*-]*:(?=\S+$)"
    ),
)


def find_positional_values(text: str, lowercase: str) -> Iterator[Span]:
    for match in PRIVATE_KEY.finditer(text) if "private key" in lowercase else ():
        material = _KEY_MATERIAL.search(match[0])
        yield Span(*match.span(), "a private key", bool(material and not is_example(material[0])))
    if "cookie" in lowercase or "curl" in lowercase:
        yield from _find_cookies(text)
    for description, keywords, pattern in _POSITIONS:
        if not any(keyword in lowercase for keyword in keywords.split()):
            continue
        for match in re.finditer(pattern, text):
            if "value" in match.re.groupindex:
                value: Value | None = Value(match.start("value"), match["value"], "Authorization" not in description)
            else:
                value = read_value(text, match.end())
            if value and is_literal(value):
                yield Span(value.start, value.end, description, is_plausible_secret(value.text))


def _find_cookies(text: str) -> Iterator[Span]:
    for header in _COOKIE_HEADER.finditer(text):
        for cookie in _COOKIE.finditer(text, *header.span("cookies")):
            value = Value(cookie.start("value"), cookie["value"] or "", True)
            if cookie["name"].lower() not in _COOKIE_ATTRIBUTES and is_literal(value):
                yield Span(
                    value.start, value.end, "a cookie", len(value.text) >= 16 and is_plausible_secret(value.text)
                )
