import json
import random
import string
import time

import pytest

from capkit.redaction import redact
from capkit.secret_scan import find_secrets
from tests.support.secret_forms import (
    ALPHANUMERIC,
    CREDENTIAL_FORMS,
    PASSWORD_FORMS,
    SYMBOLS,
    TOKEN_FORMS,
    generate_value,
    is_leaked,
)

RANDOM_TOKEN = generate_value(random.Random(1), ALPHANUMERIC, 36)
HEXADECIMAL = generate_value(random.Random(2), "0123456789abcdef", 64)


def has_certain_secret(text):
    return any(span.is_certain for span in find_secrets(text))


@pytest.mark.parametrize("form", PASSWORD_FORMS)
def test_redact_password_in_each_form_is_removed(form):
    for value in ("hunter22", "Tr0ub4dor&3", "$k9(Lm]x;Q2,z", "{7f)w@Zq/1#p", "Winter-2026!", "(x8=Vb:4<n"):
        assert not is_leaked(value, form, redact(form.replace("<V>", value))), value


@pytest.mark.parametrize("form", TOKEN_FORMS)
def test_redact_hexadecimal_token_in_each_form_is_removed(form):
    assert not is_leaked(HEXADECIMAL[:32], form, redact(form.replace("<V>", HEXADECIMAL[:32])))


@pytest.mark.parametrize("symbols", [SYMBOLS, string.punctuation])
@pytest.mark.parametrize("form", ["DB_PASSWORD=<V>", "password: <V>", 'password = "<V>"', "the password is <V>"])
def test_redact_seeded_passwords_with_symbols_are_removed(form, symbols):
    generator = random.Random(0)
    values = [generate_value(generator, ALPHANUMERIC + symbols, generator.randint(14, 32)) for _ in range(500)]
    if '"' in form:
        values = [json.dumps(value)[1:-1] for value in values]

    assert [value for value in values if is_leaked(value, form, redact(form.replace("<V>", value)))] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the password is swordfish", "the password is [secret]"),
        ("password:\n  swordfish\nport: 1", "password:\n  [secret]\nport: 1"),
        ("The password is:\n\nswordfish", "The password is:\n\n[secret]"),
        ("passphrase: correct horse battery staple\nport: 1", "passphrase: [secret]\nport: 1"),
        ("use hunter22 as the admin password", "use [secret] as the admin password"),
        ('variable "db_password" { default = "hunter22" }', 'variable "db_password" { default = "[secret]" }'),
        ("<key>Password</key><string>hunter22</string>", "<key>Password</key><string>[secret]</string>"),
        ('secrets = {"db": "hunter22"}', 'secrets = {"db": "[secret]"}'),
        ("log in with admin / hunter22", "log in with admin / [secret]"),
        ("CARD_PIN=4821 ./pay", "CARD_PIN=[secret] ./pay"),
        ("Cookie: a=first; b=second; Path=/", "Cookie: a=[secret]; b=[secret]; Path=/"),
        ("/v1?token=abc123def&page=2", "/v1?token=[secret]&page=2"),
        ("Uid=sa;Pwd=ab;1x;Encrypt=true", "Uid=sa;Pwd=[secret];Encrypt=true"),
        (f"it printed {RANDOM_TOKEN} twice", "it printed [secret] twice"),
        (f"https://example.com/hooks/{RANDOM_TOKEN}", "https://example.com/hooks/[secret]"),
        (f"rootly_{HEXADECIMAL}", "[secret]"),
    ],
)
def test_redact_secret_in_context_keeps_surrounding_text(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"4b1d{HEXADECIMAL[:36]} 00{HEXADECIMAL[:40]} v1.2.0-14-g{HEXADECIMAL[:12]} 20270102-5f3a91c0",
        "session_id: 550e8400-e29b-41d4-a716-446655440000, toolu_01XFDUDYJgAACzvnptvVoYEL",
        f"SHA256:{RANDOM_TOKEN} sha512-{RANDOM_TOKEN}==",
        "src/main/java/com/acme/OAuth2AuthorizationRequestRedirectFilter.java:120",
        "XMLHttpRequestEventTarget test_utf8_to_utf16le_x86_64 aarch64-unknown-linux-gnu libx264rgb-k8s-i18n",
        "the password is wrong; the token is expired; the password is stored in Vault; reset the password to continue",
        "password = getpass.getpass(); token: Optional[str] = None; connect(password=password)",
        "PASSWORD_FILE=/run/secrets/db TOKEN_URL=https://example.com/token bypass=always key: PROJ-1234",
        "password: ${{ secrets.DB_PASSWORD }}\nTOKEN=$(cat token.txt)\napi_key: <your key>\nsecret: {{ vault_secret }}",
        "3f9a0c1 is the password fix; the token, PROJ-1234, and the secret (auth2.py:12) changed",
        "--- PASS: TestParse (0.01s)\ninput_tokens: 1200\ncurl -u $USER:$PASSWORD; mysql -u root -p shop",
    ],
)
def test_redact_identifiers_references_and_prose_are_unchanged(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "text",
    [
        f"Use ghp_{RANDOM_TOKEN} to push.",
        "DB_PASSWORD=hunter22",
        "The staging password is Tr0ub4dor&3.",
        f'os.environ["API_KEY"] = "{HEXADECIMAL[:32]}"',
        "psql postgres://app:k8Vq2mZx@db.internal/shop",
        f"curl -H 'Authorization: Bearer {RANDOM_TOKEN}'",
        "-----BEGIN RSA " + f"PRIVATE KEY-----\n{RANDOM_TOKEN}\n",
    ],
)
def test_find_secrets_real_value_is_certain(text):
    assert has_certain_secret(text)


@pytest.mark.parametrize(
    "text",
    [
        "DB_PASSWORD=$DB_PASSWORD API_KEY=${API_KEY} TOKEN=your-token-here SECRET=changeme123",
        "postgres://user:password@localhost/db postgres://postgres:postgres@db/app",
        "ghp_" + "x" * 36,
        "AKIA" + "IOSFODNN7EXAMPLE",
        "Never commit a file that starts with -----BEGIN RSA " + "PRIVATE KEY-----",
        f"The fixture's id is {RANDOM_TOKEN}, and its cache key: {HEXADECIMAL}",
        "Hash each password with argon2id. The password is base64-encoded. Set the token to UTF-8.",
        "password: hashedPassword2, token: oauth2Token, secret: k8s-secret-v2",
    ],
)
def test_find_secrets_placeholder_or_prose_is_not_certain(text):
    assert not has_certain_secret(text)


def test_find_secrets_real_instruction_files_have_no_certain_secret(corpus):
    paths = [path for path in corpus.rglob("*.md*") if path.is_file()]

    assert len(paths) > 500
    assert [path for path in paths if has_certain_secret(path.read_text(errors="replace"))] == []


@pytest.mark.parametrize(
    "unit",
    ["password=", "password ", 'token="', "key", "eyJ-", "a", "://a:", "curl ", "cookie:a=", "<token>", "pw=a(", " "],
)
def test_redact_repetitive_input_takes_linear_time(unit):
    def measure_seconds(length):
        start_time = time.process_time()
        redact(unit * (length // len(unit)))
        return time.process_time() - start_time

    assert measure_seconds(16_000) < 20 * measure_seconds(2_000) + 0.05


@pytest.mark.parametrize("password", ["Tr0ub4dor&3", "Summer2024!", "q7]Zx.(kP_9w"])
def test_redact_password_in_each_command_or_call_is_removed(password):
    outputs = {form: redact(form.replace("<V>", password)) for form in CREDENTIAL_FORMS}

    assert [output for form, output in outputs.items() if is_leaked(password, form, output)] == []


@pytest.mark.parametrize("form", ["it printed <V> twice", 'value = "<V>"', "it printed `<V>`"])
def test_redact_seeded_passwords_without_context_are_removed(form):
    generator = random.Random(3)
    passwords = [generate_value(generator, ALPHANUMERIC + SYMBOLS, 20) for _ in range(200)]

    assert sum(is_leaked(password, form, redact(form.replace("<V>", password))) for password in passwords) <= 2


@pytest.mark.parametrize(
    "text",
    [
        "Log in with **DynamoDB**: (GitHub, GeoJSON) and `Debug|AnyCPU`",
        "the login fix is in 9bdbcaa^..9bdbcaa, see src/auth/OAuth2Client.ts and left-pad@1.3.0",
        "reset the password form in PR #4521 at 2024-02-01T09:30Z",
        "call_tPW9F2RPBs7xKkXpFnSr7ryW|fc_0e034663d442f5a20",
    ],
)
def test_redact_identifiers_near_credential_words_are_unchanged(text):
    assert redact(text) == text
