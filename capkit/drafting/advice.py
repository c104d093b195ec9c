"""Recommend the value, form, authority and lifecycle of a pattern or capability, and review past predictions.

This module only reports; it changes nothing.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from capkit.admission.requirements import check_receipts, find_unmet_requirements, format_authority_requirements
from capkit.admission.value import ValueEstimate, ValueEstimator
from capkit.checks.snapshot import check_has_guard
from capkit.drafting.sources import is_pattern_name
from capkit.economics.telemetry import format_amount
from capkit.inbox.patterns import Pattern
from capkit.instructions.render import AUTHORITY_PREFACES
from capkit.ledger.entry import Entry
from capkit.library.capability import Capability, Receipt
from capkit.library.config import Policy
from capkit.state.snapshot import BUILT_STATES, Snapshot
from capkit.state.staleness import SECONDS_PER_DAY, find_stale_offline, format_stale_reason
from capkit.text.polarity import find_forbidden_texts
lazy from capkit.ledger.bodies import AdmitBody, PredictionRecord

_TRIGGER_DESCRIPTIONS = {
    "file": "a change to {}",
    "command": "a change in the output of `{}`",
    "model": "a change of agent",
    "expires": "the end of {}",
}


@dataclass(frozen=True, slots=True)
class PolicyAnswer:
    answer: str
    reasons: list[str]


@dataclass(frozen=True, slots=True)
class PolicyAdvice:
    name: str
    kind: str
    state: str
    value: ValueEstimate
    measured_loss: str | None
    form: PolicyAnswer
    authority: PolicyAnswer
    lifecycle: PolicyAnswer


def get_policy_advice(snapshot: Snapshot, name: str) -> PolicyAdvice:
    """Return the advice for `name`. A capability takes precedence over a pattern of the same name."""
    snapshot.require_valid_ledger()
    estimator = ValueEstimator(snapshot)
    if is_pattern_name(estimator.inbox, name):
        return _advise_on_pattern(estimator, estimator.inbox.get_pattern(name))
    return _advise_on_capability(estimator, snapshot.get_capability(name))


def recommend_form(receipts: Sequence[Receipt], policy: Policy) -> PolicyAnswer:
    """Return the form that `policy` assigns to the most common kind of `receipts`."""
    if not receipts:
        return PolicyAnswer("rule", ["no receipt suggests another form"])
    [(kind, count)] = Counter(receipt.kind for receipt in receipts).most_common(1)
    form = policy.forms[kind]
    return PolicyAnswer(
        form, [f"{count} of {len(receipts)} receipts are of kind {kind}, for which policy.forms says {form}"]
    )


def _advise_on_pattern(estimator: ValueEstimator, pattern: Pattern) -> PolicyAdvice:
    policy, sighting_count = estimator.policy, len(pattern.sightings)
    form, level = recommend_form(pattern.receipts, policy), "instruction"
    lifecycle = PolicyAnswer("cache", ["it can be learned again from its receipts", _describe_audit(policy)])
    if sighting_count < policy.receipts:
        form = PolicyAnswer(
            "episode", [f"it has {sighting_count} of the {policy.receipts} sightings that make a lesson"]
        )
        lifecycle = PolicyAnswer(
            "waiting", ["it waits for another sighting, and `capkit inbox expire` clears a lone one"]
        )
        level = "evidence"
    elif level in policy.authority and sighting_count < policy.authority[level].receipts:
        level = "advice"
    if pattern.capabilities:
        lifecycle.reasons.append(f"it is promoted already, in {', '.join(pattern.capabilities)}")
    authority = PolicyAnswer(level, [f"sightings: {sighting_count}", *_describe_authority(level, policy)])
    return PolicyAdvice(
        pattern.name, "pattern", pattern.state, estimator.estimate_pattern(pattern), None, form, authority, lifecycle
    )


def _advise_on_capability(estimator: ValueEstimator, subject: Capability) -> PolicyAdvice:
    receipts = [sighting.receipt for sighting in estimator.list_sightings(subject)]
    policy = estimator.policy
    basic_findings = (
        [*check_has_guard(subject), *check_receipts(subject, receipts, policy)] if subject.reaches_agents else []
    )
    problems = [
        *(finding.problem for finding in basic_findings),
        *find_unmet_requirements(subject, receipts, policy).values(),
    ]
    requirement_reasons = [f"it falls short: {problem}" for problem in problems] or ["it has what that level needs"]
    return PolicyAdvice(
        subject.id,
        "capability",
        estimator.snapshot.states[subject.id],
        estimator.estimate_capability(subject),
        estimator.describe_measured_loss(subject),
        _advise_on_form(subject, receipts, estimator.count_failures(subject), policy),
        PolicyAnswer(
            subject.authority,
            [
                *_describe_authority(subject.authority, policy, imported="origin" in subject.contract),
                *requirement_reasons,
            ],
        ),
        _advise_on_lifecycle(estimator, subject),
    )


def _advise_on_form(subject: Capability, receipts: Sequence[Receipt], failures: int, policy: Policy) -> PolicyAnswer:
    codify = f"`capkit policy codify {subject.id}`"
    if subject.form == "rule" and failures >= policy.codify_after:
        return PolicyAnswer("tool", [f"it is a rule, and was broken {failures} times while in force: {codify}"])
    reasons = ["as its contract says" if "form" in subject.contract else "the default"]
    if (suggested := recommend_form(receipts, policy)).answer != subject.form and receipts and subject.form != "tool":
        reasons += suggested.reasons
    if subject.form == "rule" and (texts := find_forbidden_texts(subject.text)):
        reasons.append(f"a check could refuse `{texts[0]}`: {codify}")
    return PolicyAnswer(subject.form, reasons)


def _describe_authority(level: str, policy: Policy, *, imported: bool = False) -> list[str]:
    preface = None if imported else AUTHORITY_PREFACES.get(level)
    built = f'it is built below the line "{preface}"' if preface else "it is built as it is written"
    return [
        f"that level needs {format_authority_requirements(level, policy)}",
        "it is never built" if level == "evidence" else built,
    ]


def _advise_on_lifecycle(estimator: ValueEstimator, subject: Capability) -> PolicyAnswer:
    reasons = [f"review it now: {reason}" for reason in _find_review_reasons(estimator, subject)]
    for trigger in subject.contract.get("invalidation_triggers", ()):
        reasons += [f"{_TRIGGER_DESCRIPTIONS[kind].format(value)} makes it stale" for kind, value in trigger.items()]
    reasons.append("a new sighting of its pattern flags it in the inbox")
    if subject.is_commitment:
        return PolicyAnswer(
            "commitment", [*reasons, "only a person supersedes it: no audit retires it, nothing rebuilds it"]
        )
    rebuild = f"once stale, `capkit policy rebuild {subject.id}` derives it again from its sources"
    return PolicyAnswer("cache", [*reasons, _describe_audit(estimator.policy), rebuild])


def _find_review_reasons(estimator: ValueEstimator, subject: Capability) -> Iterator[str]:
    snapshot = estimator.snapshot
    if snapshot.states[subject.id] not in BUILT_STATES:
        return
    if subject.id in (stale := find_stale_offline(snapshot)):
        yield format_stale_reason(stale, subject.id)
    if failures := estimator.count_failures(subject):
        yield f"sightings in spite of it: {failures}"


def _describe_audit(policy: Policy) -> str:
    return f"an audit tests it again after {policy.evidence_days} days, and may retire it"


@dataclass(frozen=True, slots=True)
class PredictionMiss:
    kind: str
    name: str
    predicted: str
    happened: str


@dataclass(frozen=True, slots=True)
class PolicyReview:
    admissions: int
    dropped: int
    misses: list[PredictionMiss]
    suggestions: list[str]


def review_policy(snapshot: Snapshot) -> PolicyReview:
    """Compare the predictions recorded at admission with later events, and suggest policy changes."""
    snapshot.require_valid_ledger()
    estimator = ValueEstimator(snapshot)
    entries, patterns = snapshot.ledger.entries, estimator.inbox.patterns.values()
    admissions = {entry.body["capability"]: entry.body for entry in entries if entry.body["operation"] == "admit"}
    misses = [
        *_find_early_retirements(snapshot),
        *(miss for admission in admissions.values() for miss in _find_usage_misses(estimator, admission)),
        *(miss for pattern in patterns for miss in _find_recurrences(pattern)),
    ]
    counts, advice = Counter(miss.kind for miss in misses), _get_suggestions(estimator.policy)
    suggestions = [f"{kind} ({count}): {advice[kind]}" for kind, count in counts.most_common()]
    return PolicyReview(
        len(admissions), sum(bool(pattern.drops or pattern.expired) for pattern in patterns), misses, suggestions
    )


def _find_early_retirements(snapshot: Snapshot) -> Iterator[PredictionMiss]:
    """Report capabilities retired within their prediction horizon, measured from the first admission, not an edit."""
    admitted: dict[str, Entry] = {}
    for entry in snapshot.ledger.entries:
        body = entry.body
        if body["operation"] == "admit":
            admitted.setdefault(body["capability"], entry)
        elif body["operation"] in ("retire", "supersede") and (admission := admitted.pop(body["capability"], None)):
            days = max(entry.time - admission.time, 0) // SECONDS_PER_DAY
            prediction = admission.body.get("prediction")
            horizon = prediction["horizon_days"] if prediction else snapshot.config.policy.value.horizon_days
            if body["operation"] == "retire" and days < horizon:
                happened = f"retired after {days} days: {body['reason']}"
                yield PredictionMiss("soon-retired", body["capability"], _describe_prediction(prediction), happened)


def _find_usage_misses(estimator: ValueEstimator, admission: AdmitBody) -> Iterator[PredictionMiss]:
    """Report where the recorded usage of an active capability contradicts the prediction in `admission`."""
    subject = estimator.snapshot.library.capabilities.get(admission["capability"])
    prediction = admission.get("prediction")
    if subject is None or estimator.snapshot.states[subject.id] not in ("active", "edited"):
        return
    if failures := estimator.count_failures(subject):
        yield PredictionMiss(
            "still-recurring", subject.id, _describe_prediction(prediction), f"sightings in spite of it: {failures}"
        )
    net, usage = _get_predicted_net(prediction), estimator.get_usage(subject)
    if net is None or usage is None:
        return
    if net > 0 and (loss := estimator.describe_measured_loss(subject)):
        yield PredictionMiss("overrated", subject.id, _describe_prediction(prediction), loss)
    elif net <= 0 and (current_net := estimator.estimate_capability(subject).net) is not None and current_net > 0:
        happened = f"{usage.priced} recorded uses put it at {format_amount(current_net)} {estimator.policy.rates.unit}"
        yield PredictionMiss("underrated", subject.id, _describe_prediction(prediction), happened)


def _find_recurrences(pattern: Pattern) -> Iterator[PredictionMiss]:
    """Report a `pattern` that recurred after it was dropped or expired."""
    closures = [("dropped-then-recurring", drop.time, f"no lesson: {drop.reason}") for drop in pattern.drops[:1]]
    if expired := [filing.expired for filing in pattern.expired if filing.expired]:
        closures.append(("expired-then-recurring", min(expired), "a lone sighting"))
    for kind, time, predicted in closures:
        if later_count := sum(bool(sighting.filed and sighting.filed > time) for sighting in pattern.sightings):
            yield PredictionMiss(kind, pattern.name, predicted, f"sightings since: {later_count}")


def _get_predicted_net(prediction: PredictionRecord | None) -> Decimal | None:
    return None if prediction is None or prediction["net"] is None else Decimal(prediction["net"])


def _describe_prediction(prediction: PredictionRecord | None) -> str:
    if prediction is None or (net := _get_predicted_net(prediction)) is None:
        return "that it would help"
    return f"a net value of {format_amount(net)} {prediction['unit']} over {prediction['horizon_days']} days"


def _get_suggestions(policy: Policy) -> Mapping[str, str]:
    return {
        "soon-retired": f"raise policy.receipts from {policy.receipts} to {policy.receipts + 1}, "
        f"or shorten policy.value.horizon_days from {policy.value.horizon_days}",
        "still-recurring": "make each guard the task that failed, or run `capkit policy codify ID`",
        "overrated": "lower policy.rates.error, or raise policy.value.maintenance_minutes "
        f"from {format_amount(policy.value.maintenance_minutes)}",
        "underrated": f"raise policy.rates.error, or raise policy.value.horizon_days from {policy.value.horizon_days}",
        "dropped-then-recurring": "leave such patterns waiting, and try `capkit draft NAME`",
        "expired-then-recurring": "give `capkit inbox expire` more days",
    }
