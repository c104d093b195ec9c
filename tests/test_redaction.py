import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.library.capability import Receipt, deduplicate_receipts
from capkit.redaction import redact, redact_and_elide, redact_and_truncate
from capkit.state.queries import redact_receipt

# Concatenated at run time, so that secret scanners do not flag this file.
BODY = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"
KEY_BLOCK = "-----BEGIN OPENSSH " + f"PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END OPENSSH PRIVATE KEY-----"
PRIVATE = [
    (f"with ghp_{BODY}.", "with [secret]."),
    (f"sk-ant-api03-{BODY}", "[secret]"),
    (f"sk-{BODY}", "[secret]"),
    ("id AKIA" + "IOSFODNN7EXAMPLE", "id [secret]"),
    ("xoxb-" + f"1234-5678-{BODY}", "[secret]"),
    (f"glpat-{BODY}", "[secret]"),
    (f"AWS_SECRET_ACCESS_KEY={BODY}/x+z", "AWS_SECRET_ACCESS_KEY=[secret]"),
    ('{"password": "two words"}', '{"password": "[secret]"}'),
    ("the password is hunter22, ok", "the password is [secret], ok"),
    ("DB_PASSWORD=letmein make run", "DB_PASSWORD=[secret] make run"),
    ("postgres://app:p@ss@db.example.com/x", "postgres://app:[secret]@db.example.com/x"),
    (f"Authorization: Bearer {BODY}", "Authorization: Bearer [secret]"),
    (f"a\n{KEY_BLOCK}\nb", "a\n[secret]\nb"),
    (KEY_BLOCK.rpartition("\n")[0], "[secret]"),
    ("ask first.last+ci@mail.example.co.uk.", "ask [email]."),
    ("see /home/dev/app/x.py and /Users/dev.", "see ~/app/x.py and ~."),
    (r"C:\Users\First Last\app and c:/users/dev/app", r"~\app and ~/app"),
    (r'"C:\\Users\\dev\\app"', r'"~\\app"'),
    ("file:///home/dev/x PATH=/bin:/root/bin /mnt/c/Users/dev/x", "file://~/x PATH=/bin:~/bin ~/x"),
    ("/home/dev/.claude/projects/-home-dev-app/1.jsonl", "~/.claude/projects/~-app/1.jsonl"),
    (f"\x1b[31mghp_{BODY}\x1b[0m in \x1b[1m/home/dev/x", "[secret] in ~/x"),
    ('password   = "hunter22"', 'password   = "[secret]"'),
    ("db:\n  password: swordfish\n  port: 1", "db:\n  password: [secret]\n  port: 1"),
    ("PASSWORD=$ecr3t!x", "PASSWORD=[secret]"),
    ("Server=db;Pwd=hunter22", "Server=db;Pwd=[secret]"),
    (f"STRIPE_KEY={BODY} SECRET_KEY_BASE={BODY}", "STRIPE_KEY=[secret] SECRET_KEY_BASE=[secret]"),
    (f"aws_secret_access_key = /{BODY}", "aws_secret_access_key = [secret]"),
    ('{"auth": "dXNlcjpwYXNzd29yZA=="}', '{"auth": "[secret]"}'),
    ("<password>swordfish</password>", "<password>[secret]</password>"),
    ("deploy --token abc123def456 now", "deploy --token [secret] now"),
    ("docker login -u ci -p hunter22", "docker login -u ci -p [secret]"),
    ("my api key is: abc123def456", "my api key is: [secret]"),
    ("postgres://app:p/ss12@db/x", "postgres://app:[secret]@db/x"),
    ("sk-" + "abcdefgh" * 3, "[secret]"),
    # This emoji ends in a mark, which the `regex` module would take for the start of the next word.
    ("\u27a1\ufe0fcurl -u ci:hunter22", "\u27a1\ufe0fcurl -u ci:[secret]"),
    ("\u27a1\ufe0fAUTHORIZATION: Basic dXNlcjpw", "\u27a1\ufe0fAUTHORIZATION: Basic [secret]"),
    (f"\u27a1\ufe0fBearer {BODY}", "\u27a1\ufe0fBearer [secret]"),
    ("\u27a1\ufe0fCookie: sid=abcdef012345", "\u27a1\ufe0fCookie: sid=[secret]"),
    ("\u27a1\ufe0fsshpass -p hunter22 ssh", "\u27a1\ufe0fsshpass -p [secret] ssh"),
    (r"\\wsl$\Ubuntu\home\dev\x /System/Volumes/Data/Users/dev/x ?dir=%2Fhome%2Fdev%2Fx", r"~\x ~/x ?dir=~%2Fx"),
]
PUBLIC = [
    "Pass token=self.token, with sort_key=createdAtTimestampUtc and TOKEN_LIMIT=4096",
    "http://localhost:4873/@scope/name, PWD=/srv/app, --token-file ci2.txt, password: required",
    "commit 3f9a0c1d5e7b2a4c6d8e0f1a2b3c4d5e6f7a8b9c and 3f9a0c1",
    "sha256:" + "9f86d081" * 8,
    "https://github.com/org/app/pull/12#discussion_r1234567890",
    "git@github.com:org/app.git, react@18.2.0, logo@2x.png, @types/node, actions/checkout@v4.1.1",
    "The token is invalid, and the password: never log it. Keep the secret out of Git.",
    "token = os.environ['TOKEN']; password=$DB_PASSWORD; max_tokens=4096",
    "https://example.com/home/about and src/home/page.tsx and /rooted",
    "task-runner-for-the-whole-monorepo uses sk-learn, 550e8400-e29b-41d4-a716-446655440000",
]


@pytest.mark.parametrize(("text", "expected"), PRIVATE)
def test_redact_private_text_is_replaced(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize("text", PUBLIC)
def test_redact_public_text_is_unchanged(text):
    assert redact(text) == text


def test_redact_custom_home_directory_is_replaced(home):
    assert redact(f"{home}/notes {home}-other") == f"~/notes {home}-other"


FRAGMENTS = st.sampled_from(
    [text for text, _ in PRIVATE] + PUBLIC + ["password=", "token ", "@", "/home/", '"', " ", "'"]
)


@given(st.lists(FRAGMENTS | st.text(max_size=3), max_size=6).map("".join))
def test_redact_is_idempotent(text):
    assert redact(redact(text)) == redact(text)


@given(st.integers(20, 300))
def test_redact_and_elide_leaves_no_partial_secret(max_length):
    text = f"{'word ' * 10}ghp_{BODY} {'word ' * 30}{KEY_BLOCK} ghp_{BODY} {'word ' * 5}"
    shortened = redact_and_elide(text, max_length)
    assert not any(BODY[start : start + 4] in shortened for start in range(len(BODY) - 3))


@pytest.mark.parametrize("max_length", range(20, 60, 3))
def test_redact_and_elide_name_at_cut_still_redacts_value(max_length):
    assert "hunter" not in redact_and_elide(f"{'word ' * 400}the password is hunter22 for now", max_length)


def count_distinct_receipts(*sources):
    return len(deduplicate_receipts(redact_receipt(Receipt("correction", source, "note", "p")) for source in sources))


@pytest.mark.parametrize(
    "sources",
    [
        ("/home/one/run.log", "/home/two/run.log"),
        ("mail from one@example.com", "mail from two@example.com"),
        ("run 1 23", "run 12 3"),
        ("deadbeef01", "deadbeef02"),
        ("1234567", "12345678"),
    ],
)
def test_redact_receipt_distinct_sources_stay_distinct(sources):
    assert count_distinct_receipts(*sources) == 2


@pytest.mark.parametrize(
    "sources",
    [
        ("/home/one/run.log", "/home/one/run.log "),
        ("PR 12", "pr12"),
        ("https://example.com/pull/1/", "example.com/pull/1"),
        ("commit 1234567", "1234567abc" + "0" * 30, "1234567a"),
    ],
)
def test_deduplicate_receipts_source_variants_count_once(sources):
    assert count_distinct_receipts(*sources) == 1


def test_redact_receipt_is_idempotent():
    once = redact_receipt(Receipt("correction", "/home/one/run.log", "note", "p"))
    assert redact_receipt(once) == once


@given(
    st.lists(st.one_of(FRAGMENTS, st.just("\n"), st.just("words " * 40)), max_size=30).map(" ".join),
    st.integers(1, 400),
)
def test_redact_and_truncate_returns_prefix_of_redacted_text(text, max_length):
    truncated = redact_and_truncate(text, max_length)
    assert redact(text).startswith(truncated.removesuffix("…"))
    assert truncated.endswith("…") == (truncated != redact(text))
