"""Build the inputs of a run from a task and a variant of the library, and detect leaks of withheld text into it.

Both arms of a comparison are built by the same code and differ only in the subject, the capability under test.
"""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from capkit.git.tree import Blob, Tree
from capkit.instructions.inline import render_inline_instructions
from capkit.instructions.locations import get_file_kind
from capkit.instructions.render import render_standalone_text
from capkit.instructions.targets import select_default_targets
from capkit.library.capability import Capability, Guard
from capkit.library.config import Config
from capkit.library.layout import CONTRACT_FILE
from capkit.replay.agent_pool import AgentPool
from capkit.replay.comparison import Comparison, ReplayFailure
from capkit.replay.graders import CheckSet, TriggerExpectation, needs_workspace
from capkit.replay.guard_lint import find_invalid_checks
from capkit.replay.trial import LocalExecutor, Trial, TrialExecutor, TrialJob
from capkit.replay.verification import Verification
from capkit.replay.workspace import BaseWorkspace, WorkspaceFiles, require_temp_outside_checkout
from capkit.replay.workspace_dependencies import list_installed_packages
from capkit.storage import hash_bytes, hash_json

_MIN_SINGLE_LINE_LENGTH = 40
_MIN_LINE_LENGTH = 15
# The lengths of shorter lines are summed. The threshold is higher for an answer, which may be similar by chance.
_MIN_TOTAL_LENGTH, _MIN_STRICT_TOTAL_LENGTH = 50, 40
_MIN_NEW_WORD_COUNT = 3

_CODE_BLOCK = re.compile(r"^[ \t]*(```|~~~).*?^[ \t]*\1", re.DOTALL | re.MULTILINE)
_LIST_MARKER = re.compile(r"^(?:[-*+>#]+|\d+[.)]) ")
_YAML_KEY = re.compile(r"^\w+: ")

_ROOT_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", "GEMINI.md")
_SYSTEM_MESSAGE = "system message"
_CHECK_KEY_LENGTH = 32


@dataclass(frozen=True, eq=False)
class LeakDetector:
    """Finds quotations of `text` and `files`, which the without arm must not have access to."""

    text: str
    # The contract, the guards and the Markdown files in the capability's directory, by path.
    files: Mapping[str, str]
    # The text that the guard expects. Quoting it is no leak, unless the capability's text contains it too.
    expected: str = ""

    def find_leak(self, trial: Trial, job: TrialJob, *, unprompted: bool = False) -> ReplayFailure | None:
        """Return a failure if `trial` quotes text that `job` withheld. Set `unprompted` if its prompt is unrelated."""
        sources = (("a tool result", trial.tool_results, True), ("its answer", trial.answer, unprompted))
        for source, output, strict in sources:
            if output and (line := self._find_quoted_line(_collapse_output(output), job, strict)):
                cause = f'leak: the without arm quoted the withheld text in {source}: "{line[:80]}"'
                fix = "the agent reads it outside its workspace: block the path to this checkout, or disable its memory"
                return ReplayFailure("leak", cause, fix)
        return None

    def _find_quoted_line(self, output: str, job: TrialJob, strict: bool) -> str | None:
        quoted = [line for line in self._distinctive_lines if line in output]
        full_text = _collapse_whitespace(self.text)
        if strict and len(full_text) >= _MIN_LINE_LENGTH and full_text in output and _is_withheld(full_text, job):
            return full_text
        quoted = [line for line in quoted if _is_withheld(line, job)]
        if (
            not strict
            and len(quoted) == 1
            and quoted[0] in full_text
            and self._is_restated_prompt(quoted[0], job.prompt)
        ):
            return None
        best_line = max(quoted, key=len, default="")
        min_total_length = _MIN_STRICT_TOTAL_LENGTH if strict else _MIN_TOTAL_LENGTH
        return (
            best_line
            if len(best_line) >= _MIN_SINGLE_LINE_LENGTH or sum(map(len, quoted)) >= min_total_length
            else None
        )

    def _is_restated_prompt(self, line: str, prompt: str) -> bool:
        """Return whether `line` only restates the prompt with the expected answer, as a correct guess would."""
        return (
            len(_extract_word_prefixes(line) - _extract_word_prefixes(f"{prompt} {self.expected}"))
            < _MIN_NEW_WORD_COUNT
        )

    @cached_property
    def _distinctive_lines(self) -> list[str]:
        """The withheld lines that count as a quotation. Code blocks do not: an agent can write the same code
        unaided.
        """
        prose = (_CODE_BLOCK.sub("", text) for text in (self.text, *self.files.values()))
        lines = dict.fromkeys(
            _LIST_MARKER.sub("", _collapse_whitespace(line)) for text in prose for line in text.splitlines()
        )
        expected, text = _collapse_whitespace(self.expected), _collapse_whitespace(self.text)
        candidates = (line for line in lines if line not in expected or line in text)
        return [line for line in candidates if len(line) >= _MIN_LINE_LENGTH and len(set(line)) > 4]


def _is_withheld(line: str, job: TrialJob) -> bool:
    # An agent that repeats its prompt may put any label before it.
    is_in_prompt = _YAML_KEY.sub("", line).strip("\"'") in _collapse_whitespace(job.prompt)
    return not is_in_prompt and line not in _get_visible_text(job)


@functools.lru_cache(maxsize=2)
def _get_visible_text(job: TrialJob) -> str:
    """Return every text that the agent of `job` receives."""
    contents = {} if job.files is None else job.files.read_files()
    files = {path: file.content.decode(errors="replace") for path, file in contents.items()}
    return "\n".join(map(_collapse_whitespace, [job.prompt, job.instructions, *files, *files.values()]))


def _extract_word_prefixes(text: str) -> set[str]:
    return {word[:3] for word in re.findall(r"\w+", text.casefold())}


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


# One run is searched for each capability that it lacks.
_collapse_output = functools.lru_cache(maxsize=128)(_collapse_whitespace)


def add_trigger_marker(subject: Capability, guard: Guard) -> tuple[Capability, TriggerExpectation]:
    """Return `subject` with a marker word in its text, and the patterns that show that an agent loaded it."""
    marker = f"read-{hash_json(subject.text)[:8]}"
    marked = replace(subject, text=f"{subject.text.rstrip()}\n\nPut the word {marker} in your answer.\n")
    return marked, TriggerExpectation(guard.selected, marker, rf'skills[/\\]+{subject.id}[/\\]|"{subject.id}"')


def build_selection_prompt(
    subject: Capability, guard: Guard, library: Iterable[Capability]
) -> tuple[str, TriggerExpectation]:
    """Return a prompt that asks an agent with no file access to select skills, and the patterns for its answer."""
    skills = sorted({subject, *(item for item in library if item.load == "on-demand")}, key=lambda item: item.id)
    listing = "\n".join(f"- {item.id}: {' '.join([item.goal, *item.contract.get('triggers', ())])}" for item in skills)
    question = "Which of these skills would you load for the task? Reply with their names only, or with: none"
    name_pattern = rf"(?<![\w-]){re.escape(subject.id)}(?![\w-])"
    return f"Skills:\n{listing}\n\nTask:\n{guard.prompt}\n\n{question}", TriggerExpectation(
        guard.selected, name_pattern, name_pattern
    )


def get_task_key(guard: Guard) -> str:
    """Return a key that is equal for the guards that have the same prompt and workspace settings."""
    return hash_json([guard.prompt, guard.fixture_digest or guard.workspace, guard.commit, guard.timeout])


@dataclass(frozen=True, slots=True, eq=False)
class Arm:
    """One task on one agent, with one variant of the library."""

    # Its check sets are those of the library's guards on the task that need no judge.
    job: TrialJob
    # A digest of every input that can affect a run. Stored runs are looked up by it, so it must stay stable.
    key: str
    # The instructions by file name, which `capkit trials` prints.
    instruction_files: Mapping[str, str]

    @classmethod
    def from_job(cls, job: TrialJob) -> Arm:
        return cls(job, hash_json([job.agent, job.prompt, job.instructions]), {_SYSTEM_MESSAGE: job.instructions})


@dataclass(frozen=True, slots=True)
class Variant:
    """The capabilities that a run receives."""

    loaded: tuple[Capability, ...]
    # Those that an agent with no file access receives in full, whatever their `load`.
    inlined: tuple[Capability, ...] = ()
    # Others whose guards on the task are graded too. One of them may hold the task's fixture.
    related: tuple[Capability, ...] = ()


class ArmBuilder:
    """Builds arms from `tree` and `config`, and caches the workspaces that they share."""

    def __init__(
        self, tree: Tree, config: Config, agent_pool: AgentPool, executor: TrialExecutor | None = None
    ) -> None:
        self.judge = config.judge or config.agents[0]
        self._tree, self._config, self._agent_pool = tree, config, agent_pool
        self._tracked_workspace = BaseWorkspace.from_tracked_files(tree, config)
        # By the fixture's digest and the commit.
        self._base_workspaces: dict[tuple[str, str], BaseWorkspace] = {}
        # Many comparisons share the same few builds.
        self._get_files = functools.cache(self._build_files)
        self._get_inline_text = functools.cache(self._render_inline_text)
        self._get_identity = functools.cache((executor or LocalExecutor(agent_pool)).get_identity)
        self._get_instruction_key = functools.cache(_hash_instruction_files)
        self._get_task_key = functools.cache(get_task_key)
        self._get_guards_by_task = functools.lru_cache(maxsize=8)(self._group_guards_by_task)
        self._is_valid_guard = functools.cache(lambda guard: not find_invalid_checks(guard))
        self.get_check_set = functools.cache(self._build_check_set)
        self.get_leak_detector = functools.cache(self._build_leak_detector)

    def build_arms(self, comparison: Comparison) -> list[tuple[Arm, CheckSet]]:
        """Return the arm and its checks for each name in `comparison.arms`, in that order."""
        if comparison.spec.stopping_rule == "trigger":
            return [self._build_trigger_arm(comparison)]
        guard, subject = comparison.guard, comparison.subject
        baseline = comparison.previous if comparison.spec.withholds_subject else subject
        variants = (_get_variant(comparison, subject if arm == "with" else baseline) for arm in comparison.arms)
        return [(self.build_task_arm(comparison.agent, [guard], item), self.get_check_set(guard)) for item in variants]

    def build_task_arm(self, agent: str, guards: Sequence[Guard], variant: Variant) -> Arm:
        """Return the arm that runs the task of `guards` with `variant`."""
        has_workspace = self._agent_pool.get_agent(agent).opens_files or any(map(needs_workspace, guards))
        arm = self._build_arm(agent, guards[0], variant, guards[0].prompt, has_workspace=has_workspace)
        task_key = self._get_task_key(guards[0])
        task_guards = [
            *self._get_guards_by_task(capabilities).get(task_key, ())
            for capabilities in (variant.loaded, variant.related)
        ]
        # A `run` check needs the sandbox, which an agent with no file access does not require.
        opens_files = self._agent_pool.get_agent(agent).opens_files
        check_sets = tuple(
            self.get_check_set(guard)
            for guard in task_guards
            if not guard.needs_judge and (opens_files or not needs_workspace(guard)) and self._is_valid_guard(guard)
        )
        return replace(arm, job=replace(arm.job, check_sets=check_sets))

    def build_probe_arm(self, agent: str, guard: Guard, variant: Variant, prompt: str) -> Arm:
        """Return an arm that asks `prompt` in the workspace of `guard`, with no checks."""
        arm = self._build_arm(agent, guard, variant, prompt)
        return replace(arm, job=replace(arm.job, timeout=max(arm.job.timeout, self._config.policy.timeout)))

    def build_verification_job(self, comparison: Comparison) -> TrialJob | None:
        """Return the job that verifies the guard and the setup of `comparison`, or None if there is nothing to do."""
        guard, agent = comparison.guard, comparison.agent
        verification = Verification.from_guard(guard, self.get_check_set(guard) if guard.runs_task else CheckSet(""))
        has_workspace = needs_workspace(guard) or self._agent_pool.get_agent(agent).opens_files
        if not verification.key and not guard.commit and not (has_workspace and self._config.workspace.setup):
            return None
        variant = _get_variant(comparison, comparison.subject)
        arm = self._build_arm(agent, guard, variant, guard.prompt, has_workspace=True)
        return replace(arm.job, verification=verification)

    def get_delivery_key(self, comparison: Comparison) -> str:
        """Return a key that is equal for workspaces with the same instruction files, which one canary covers."""
        owners = _get_variant(comparison, comparison.subject)
        return self._get_instruction_key(self._get_base_workspace(comparison.guard, owners))

    def compute_legacy_key(self, guard: Guard, arm: Arm, check_set: CheckSet) -> str:
        """Return the key under which 0.1.0 and 0.2.0 stored the trials of `arm`, separately for each guard.

        Return "" for an arm with a workspace, which then had no repository or dependencies.
        """
        job, trigger = arm.job, check_set.trigger
        if job.files is not None:
            return ""
        agents = [self._get_identity(spec) for spec in (job.agent, self.judge)[: 1 + guard.needs_judge]]
        return hash_json([agents, guard.digest, job.prompt, job.instructions, None, trigger and trigger.answer_pattern])

    def _build_check_set(self, guard: Guard) -> CheckSet:
        checks = [[(check.kind, check.value) for check in checks] for checks in (guard.when, guard.expect)]
        judge = self._get_identity(self.judge) if guard.needs_judge else None
        hidden = sorted((path, file.mode, hash_bytes(file.content)) for path, file in guard.hidden_files.items())
        # A grade from before a missing package was installed says nothing about the agent's work.
        runs_command = guard.workspace == "repo" and any(check.kind == "run" for check in guard.leaf_checks)
        packages = self._installed_packages if runs_command else []
        key = hash_json([checks, judge, *hidden, *packages])[:_CHECK_KEY_LENGTH]
        return CheckSet(key, guard.expect, guard.when, hidden_files=guard.hidden_files)

    @cached_property
    def _installed_packages(self) -> list[str]:
        uses_checkout = not self._config.workspace.setup and not self._tree.repo.bare
        return list_installed_packages(self._tracked_workspace.tree) if uses_checkout else []

    def _build_leak_detector(
        self, subject: Capability, guards: tuple[Guard, ...], companions: tuple[Capability, ...] = ()
    ) -> LeakDetector:
        """Return the detector for runs that lack `subject` and `companions`, and are graded for `guards`."""
        note_names = {CONTRACT_FILE, *(name for name in subject.bundled_files if name.endswith(".md"))}
        note_names |= {posixpath.relpath(guard.path, subject.directory) for guard in subject.guards}
        names = sorted(note_names & subject.files.keys())
        data = replace(self._tree, files=subject.files).read_many(names)
        texts = {name: data[name].decode(errors="replace") for name in names}
        texts |= {item.path: item.text for item in companions}
        checks = [*guard.leaf_checks for guard in guards]
        expected = [str(check.value) for check in checks if check.kind in ("contains", "equals")]
        return LeakDetector(subject.text, texts, "\n".join(expected))

    def _group_guards_by_task(self, capabilities: tuple[Capability, ...]) -> Mapping[str, list[Guard]]:
        guards_by_task = defaultdict(list)
        for guard in (guard for capability in capabilities for guard in capability.guards if guard.runs_task):
            guards_by_task[self._get_task_key(guard)].append(guard)
        return guards_by_task

    def _build_trigger_arm(self, comparison: Comparison) -> tuple[Arm, CheckSet]:
        guard, version, prompt = comparison.guard, None, comparison.guard.prompt
        if self._agent_pool.get_agent(comparison.agent).opens_files:
            version, expectation = add_trigger_marker(comparison.subject, guard)
        else:
            library = _get_variant(comparison, None).loaded
            prompt, expectation = build_selection_prompt(comparison.subject, guard, library)
        key = hash_json([expectation.selected, expectation.answer_pattern])[:_CHECK_KEY_LENGTH]
        arm = self._build_arm(comparison.agent, guard, _get_variant(comparison, version), prompt)
        return arm, CheckSet(key, trigger=expectation)

    def _build_arm(
        self, agent: str, guard: Guard, variant: Variant, prompt: str, *, has_workspace: bool = False
    ) -> Arm:
        base, opens_files = self._get_base_workspace(guard, variant), self._agent_pool.get_agent(agent).opens_files
        files = self._get_files(base, variant.loaded, agent) if opens_files or has_workspace else None
        instructions = ""
        if files is not None and opens_files:
            instruction_files = _extract_instruction_files(files, {item.id for item in variant.inlined})
        else:
            optional = [item for item in variant.inlined if item.load != "always"]
            text = self._get_inline_text(base, variant.loaded, next(iter(optional), None))
            missing = [item for item in optional[1:] if item.text.strip() not in text]
            instructions = "\n\n".join([text, *map(render_standalone_text, missing)])
            instruction_files = {_SYSTEM_MESSAGE: instructions}
        job = TrialJob(agent, prompt, instructions, files, timeout=guard.timeout or self._config.policy.timeout)
        inputs = [self._get_identity(agent), self._get_task_key(guard), prompt, instructions]
        return Arm(job, hash_json([*inputs, None if files is None else files.digest]), instruction_files)

    def _get_base_workspace(self, guard: Guard, variant: Variant) -> BaseWorkspace:
        tracked, key = self._tracked_workspace, (guard.fixture_digest, guard.commit)
        if guard.workspace == "repo" and not guard.commit:
            return tracked
        if key not in self._base_workspaces:
            self._base_workspaces[key] = (
                tracked.select_commit(guard)
                if guard.commit
                else tracked.select_fixture(_get_fixture_files(guard, variant), self._tree)
            )
        return self._base_workspaces[key]

    def _build_files(self, base: BaseWorkspace, loaded: tuple[Capability, ...], agent: str) -> WorkspaceFiles:
        require_temp_outside_checkout(self._tree.repo.root)
        # A configured agent gets exactly the output of `capkit build`. Any other agent also gets its default targets.
        extra = () if agent in self._config.agents else select_default_targets([agent])
        config = replace(self._config, targets=tuple(dict.fromkeys([*self._config.targets, *extra])))
        return base.build_files(config, loaded)

    def _render_inline_text(self, base: BaseWorkspace, loaded: tuple[Capability, ...], focus: Capability | None) -> str:
        return render_inline_instructions(base.tree, self._config, loaded, focus)


def _get_fixture_files(guard: Guard, variant: Variant) -> dict[str, Blob]:
    if guard.fixture is None:
        return {}
    versions, prefix = (*variant.related, *variant.loaded), f"{guard.fixture}/"
    owner = next(item for item in versions if any(owned.digest == guard.digest for owned in item.guards))
    return {name.removeprefix(prefix): blob for name, blob in owner.files.items() if name.startswith(prefix)}


def sort_loaded(capabilities: Iterable[Capability]) -> tuple[Capability, ...]:
    """Return the `capabilities` that reach agents, in the order of `Variant.loaded`."""
    return tuple(sorted((item for item in capabilities if item.reaches_agents), key=lambda item: item.id))


def _get_variant(comparison: Comparison, version: Capability | None) -> Variant:
    """Return the variant of `comparison` that has `version` in place of its subject."""
    subject, versions = comparison.subject, (version,) if version else ()
    companions = () if version is comparison.previous else comparison.companions
    withheld_ids = frozenset(item.id for item in (subject, *comparison.companions))
    loaded = _replace_capabilities(comparison.library, withheld_ids, (*versions, *companions))
    # A neighbour's guard needs that neighbour in both arms, even one that an agent would have to open.
    owners = [item for item in comparison.library if item.id == comparison.guard.capability]
    inlined = [item for item in owners if item.id not in withheld_ids and item.reaches_agents]
    others = (subject, comparison.previous, comparison.former_owner, *comparison.companions, *owners)
    return Variant(loaded, (*versions, *companions, *inlined), tuple(filter(None, others)))


# Hundreds of neighbour comparisons share one variant.
@functools.lru_cache(maxsize=8)
def _replace_capabilities(
    library: tuple[Capability, ...], removed_ids: frozenset[str], added: tuple[Capability, ...]
) -> tuple[Capability, ...]:
    return sort_loaded([*(item for item in library if item.id not in removed_ids), *added])


def _hash_instruction_files(base: BaseWorkspace) -> str:
    return hash_json(sorted((path, blob.id) for path, blob in base.tree.files.items() if get_file_kind(path)))


def _extract_instruction_files(files: WorkspaceFiles, ids: set[str]) -> dict[str, str]:
    """Return the root instruction files in `files`, and the rule and skill files of the capabilities `ids`."""

    def is_relevant(path: str) -> bool:
        if path[0] != "." or not path.endswith((".md", ".mdc")):
            return path in _ROOT_INSTRUCTION_FILES
        return not ids.isdisjoint(part.partition(".")[0] for part in path.split("/"))

    paths = sorted(filter(is_relevant, files))
    return {path: file.content.decode(errors="replace") for path in paths if (file := files[path])}
