"""Read incidents from sources other than agent sessions: JUnit reports, GitHub reviews and Git reverts."""

import re
from collections.abc import Iterator
from pathlib import Path
lazy from xml.etree import ElementTree

from capkit.errors import InputError
from capkit.git.repository import Repository, iter_commits
from capkit.storage import hash_json
from capkit.transcripts.corrections import requests_change
from capkit.transcripts.events import Event, FormatReader, Incident, JsonRecord, TranscriptItem, extract_text


def read_failed_tests(path: Path) -> Iterator[Incident]:
    """Yield one incident for each distinct failure message in the report at `path`."""
    suite_attributes: dict[str, str] = {}
    seen_messages: set[str] = set()
    for step, element in _iter_elements(path):
        if step == "start" and element.tag == "testsuite":
            suite_attributes = dict(element.attrib)
        elif step == "end" and element.tag == "testcase":
            test_name = ".".join(filter(None, (element.get("classname"), element.get("name"))))
            for failure in (child for child in element if child.tag in ("failure", "error")):
                detail = (failure.text or "").strip()
                message = (failure.get("message") or detail).strip().partition("\n")[0]
                if (message or test_name) not in seen_messages:
                    seen_messages.add(message or test_name)
                    event_id = hash_json([suite_attributes, element.attrib, message])
                    event = Event(
                        "run",
                        event_id,
                        f"#{test_name}",
                        detail or message,
                        test_name,
                        True,
                        suite_attributes.get("timestamp"),
                    )
                    yield Incident(
                        "failed-check", f"{test_name} failed: {message}".removesuffix(": "), event, "", (event,)
                    )
            element.clear()


def _iter_elements(path: Path) -> Iterator[tuple[str, ElementTree.Element]]:
    with path.open("rb") as file:
        try:
            steps = ElementTree.iterparse(file, ("start", "end"))
            step, root = next(steps)
            if root.tag not in ("testsuites", "testsuite"):
                raise InputError(
                    "unknown-format",
                    f"the XML root is <{root.tag}>, so the file is not a JUnit report",
                    "pass a report whose root is <testsuites> or <testsuite>",
                    path=str(path),
                )
            yield step, root
            yield from steps
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            line = error.position[0] if isinstance(error, ElementTree.ParseError) else 1
            message = f"the XML is malformed: {error}"
            raise InputError("damaged-file", message, "export the report again", path=str(path), line=line) from error


# `gh pr view --json` gives only `author.login`, without the `[bot]` suffix that the REST API has.
_BOT_LOGIN = re.compile(
    r"app/.+|.+(?:\[bot\]|[-_]bot)|amazon-q-developer|augmentcode|chatgpt-codex-connector|claude|codacy-production"
    r"|codeant-ai|codecov|coderabbitai|copilot|copilot-pull-request-reviewer|copilot-swe-agent|cubic-dev-ai|cursor"
    r"|deepsource-io|dependabot|devin-ai-integration|ellipsis-dev|gemini-code-assist|github-actions"
    r"|github-advanced-security|github-code-quality|graphite-app|greptile-apps|korbit-ai|qodo-code-review"
    r"|qodo-merge-pro|renovate|sentry|sonarcloud|sonarqubecloud|sourcery-ai",
    re.IGNORECASE,
)


class ReviewsReader(FormatReader):
    name = "github-reviews"

    @staticmethod
    def matches_format(record: JsonRecord) -> bool:
        is_review = "state" in record and ("submitted_at" in record or "submittedAt" in record or "body" in record)
        return is_review or "diff_hunk" in record or "reviews" in record or "latestReviews" in record

    def read_record(self, record: JsonRecord, location: str) -> Iterator[TranscriptItem]:
        reviews = record.get("reviews", record.get("latestReviews"))
        if reviews is None:
            yield from _find_rejections(record, "", location)
        for number, review in enumerate((reviews["nodes"] if isinstance(reviews, dict) else reviews) or (), 1):
            yield from _find_rejections(review, extract_text(record.get("url")), f"{location}#{number}")


def _is_bot(author: JsonRecord) -> bool:
    """Return True if `author` is a bot, by account type if the export has one and otherwise by login."""
    login, account_type = str(author.get("login")), author.get("type") or author.get("__typename")
    if account_type:
        return account_type == "Bot" or login.endswith("[bot]")
    return bool(author.get("is_bot") or _BOT_LOGIN.fullmatch(login))


def _find_rejections(review: JsonRecord, pull_request_url: str, location: str) -> Iterator[Incident]:
    body, author = extract_text(review.get("body")).strip(), review.get("user") or review.get("author") or {}
    if _is_bot(author):
        return
    is_objection = "diff_hunk" in review and not review.get("in_reply_to_id") and requests_change(body)
    if review.get("state") == "CHANGES_REQUESTED" or is_objection:
        time = review.get("submitted_at") or review.get("submittedAt") or review.get("created_at")
        # The REST API and `gh` use different review ids, so the id hashes fields that both export.
        event_id = hash_json([author.get("login"), time, body] if time else review)
        source = extract_text(review.get("html_url")) or (
            f"{pull_request_url}#{review.get('id', '')}" if pull_request_url else ""
        )
        comment_event = Event("user", event_id, location, body, time=time)
        diff_event = Event(
            "edit", event_id, location, extract_text(review.get("diff_hunk")), extract_text(review.get("path"))
        )
        episode = (diff_event, comment_event) if diff_event.text else (comment_event,)
        yield Incident("rejected-review", body or "Changes were requested", comment_event, source.rstrip("#"), episode)


_REVERT = re.compile(r"\Arevert(?:s|ed)?\b|^This reverts commit [0-9a-f]{7}", re.IGNORECASE | re.MULTILINE)
_REAPPLY = re.compile(r'reapply\b|revert "revert\b', re.IGNORECASE)
_BOILERPLATE = re.compile(r"^(?:This reverts commit .*|changes made to [0-9a-f]+\.|[\w-]+-[Bb]y: .*)$", re.MULTILINE)


def find_reverts(repo: Repository) -> Iterator[Incident]:
    """Yield an incident for each revert commit reachable from HEAD of `repo`."""
    if not repo.find_commit("HEAD"):
        return
    for commit in iter_commits(repo, "HEAD"):
        # The merge of a revert's pull request repeats the commit inside it.
        if len(commit.parents) == 1 and _REVERT.search(commit.message) and not _REAPPLY.match(commit.message):
            # A cherry-pick keeps the author, the time and the subject.
            event_id = (
                f"{commit.email} {commit.time.timestamp()} {commit.message.partition('(cherry picked')[0].strip()}"
            )
            event = Event("undo", event_id, "", commit.message.strip(), time=commit.time.timestamp())
            yield Incident("revert", " ".join(_BOILERPLATE.sub("", commit.message).split()), event, commit.id, (event,))
