"""Parse one clause of an English rule into checks. A clause with any word outside the grammar has none."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from capkit.grading import rule_grammar as grammar
from capkit.grading.command_patterns import (
    AMBIGUOUS_PROGRAMS,
    is_unquoted_command,
    list_documented_forms,
    list_forbidden_forms,
    list_required_forms,
    parse_code_expression,
    parse_commands,
    parse_path_glob,
)
from capkit.grading.evaluator import matches_pattern
from capkit.grading.rule_grammar import BEFORE, CODE, NEVER, RUN, decode_code, encode_code
from capkit.grading.shell import parse_shell
from capkit.library.capability import Check


class ClauseChecks(NamedTuple):
    when: tuple[Check, ...]
    expect: tuple[Check, ...]


def _combine_alternatives(alternatives: Sequence[Any]) -> Check:
    """Return the check that holds if any `command` check with a value in `alternatives` holds."""
    if len(alternatives) == 1:
        return Check("command", alternatives[0])
    return Check("any_of", [{"command": value} for value in alternatives])


def _match_templates(templates: Iterable[str], clause: str) -> Iterable[re.Match[str]]:
    return (match for template in templates if (match := re.fullmatch(template, clause)))


def _strip_filler(text: str) -> str:
    return grammar.EMPHASIS.sub("", grammar.PREAMBLE.sub("", text, count=1))


class ClauseParser:
    """Parses normalized clauses. `context` is the normalized text around them, which may recommend other commands.

    With `is_advisory`, it also parses preferences and documented commands, whose breach is no certain violation.
    """

    def __init__(self, project_commands: Container[str], context: str, *, is_advisory: bool) -> None:
        self._is_advisory = is_advisory
        self._project_commands = project_commands
        self._context = context

    def parse_clause(self, clause: str) -> ClauseChecks | None:
        clause = _strip_filler(clause)
        if not self._is_advisory:
            return self._parse_strict_clause(clause)
        strict_clause = _strip_filler(grammar.ON_REQUEST.sub("", clause))
        for wording, replacement in grammar.SOFT_WORDINGS:
            strict_clause = re.sub(wording, replacement, strict_clause)
        return (
            self._parse_strict_clause(strict_clause)
            or self._parse_documented_command(clause)
            or _parse_package_manager(clause)
            or _parse_python_runner(clause)
            or _parse_code_requirement(clause)
        )

    def _parse_strict_clause(self, clause: str) -> ClauseChecks | None:
        return (
            self._parse_ordering(clause)
            or self._parse_follow_up(clause)
            or self._parse_prohibition(clause)
            or self._parse_substitution(clause)
            or _parse_path_rule(clause)
            or self._parse_code_rule(clause)
            or _parse_commit_message_rule(clause)
        )

    def _parse_documented_command(self, clause: str) -> ClauseChecks | None:
        """Parse a clause such as "Lint: `make lint`". It applies when any command with that purpose runs."""
        for match in _match_templates(grammar.DOCUMENTED_COMMANDS, clause):
            patterns = self._parse_command_phrase(match["code"])
            forms = list_documented_forms(patterns[0]) if len(patterns) == 1 else []
            for label, expression in grammar.COMMAND_PURPOSES if forms else ():
                is_implied = re.fullmatch(grammar.NEUTRAL_LABEL, match["purpose"]) and re.search(
                    expression, patterns[0]
                )
                if is_implied or re.fullmatch(label, match["purpose"]):
                    conditions = [{"command": {"regex": expression}}, {"command": forms[0]}]
                    # An agent that changes a test has reason to run it.
                    conditions += [{"diff": {"path": grammar.TEST_GLOB}}] if "pytest" in expression else []
                    return ClauseChecks((Check("any_of", conditions),), (_combine_alternatives(forms),))
        return None

    def _parse_code_rule(self, clause: str) -> ClauseChecks | None:
        """Parse a rule that forbids some code, or replaces it with other code."""
        glob = ""
        if scope := grammar.CODE_SCOPE.fullmatch(clause):
            globs = _parse_globs(scope["path"]) if scope["path"] else [grammar.TEST_GLOB if scope["tests"] else ""]
            if len(globs) != 1:
                return None
            clause, glob = scope["rule"], globs[0]
        for match in _match_templates((*grammar.CODE_PROHIBITIONS, *grammar.SUBSTITUTIONS), clause):
            recommended_phrase = match.groupdict().get("recommended", "")
            # Beside an alternative, a plain word such as `var` may belong to any language.
            forbidden = self._parse_code_items(match["forbidden"], glob, is_distinctive=bool(recommended_phrase))
            recommended_code = map(decode_code, re.findall(CODE, recommended_phrase))
            if not forbidden or any(re.search(item["added"], code) for code in recommended_code for item in forbidden):
                continue
            recommended = self._parse_code_items(recommended_phrase, glob, is_distinctive=True)
            when = (_combine_changes([*recommended, *forbidden]),) if recommended else ()
            return ClauseChecks(when, tuple(Check("not", {"diff": change}) for change in forbidden))
        return None

    def _parse_code_items(self, phrase: str, glob: str, *, is_distinctive: bool) -> list[dict[str, str]]:
        """Return a `diff` value for each item of `phrase` that names code. `glob` limits the files, if it is set."""
        known_code = (*grammar.FORBIDDEN_CODE, *(grammar.ADVISORY_CODE if self._is_advisory else ()))
        changes = []
        for item in grammar.SEPARATOR.split(phrase):
            name, match = grammar.quote_code(item), grammar.CODE_ITEM.fullmatch(item)
            known = next(((path, added) for wording, path, added in known_code if re.fullmatch(wording, name)), None)
            if known and (self._is_advisory or not is_distinctive or not name.strip("`").isalpha()):
                changes.append({"path": glob or known[0], "added": known[1]})
            elif match and (added := parse_code_expression(decode_code(match[1]), allow_identifier=self._is_advisory)):
                changes.append({"path": glob or grammar.SOURCE_GLOB, "added": added})
            elif not match and not (changes and self._is_advisory and not grammar.RESTRICTION.search(item)):
                return []
        return changes

    def _parse_command_phrase(self, phrase: str) -> list[str]:
        match = grammar.COMMAND_NOUN.fullmatch(phrase)
        name = match[1] if match else ""
        code = decode_code(name)
        if re.fullmatch(CODE, name) or is_unquoted_command(code):
            return parse_commands(re.sub(r"^ripgrep$", "rg", code), self._project_commands)
        return []

    def _parse_triggers(self, phrase: str) -> list[str]:
        triggers = []
        for item in grammar.SEPARATOR.split(_strip_filler(grammar.REMEDY.sub("", phrase))):
            item = grammar.TRIGGER_SUBJECT.sub(
                "", re.sub(r" to (?:catch|avoid|ensure|make sure|keep) .+", "", item), count=1
            )
            item = re.sub(rf" (?:with )?(?={encode_code('git ')}).+", "", item)
            patterns = [pattern for template, pattern in grammar.TRIGGERS if re.fullmatch(template, item)]
            if len(patterns := patterns or self._parse_command_phrase(item)) != 1:
                return []
            triggers += patterns
        return list(dict.fromkeys(triggers))

    def _parse_requirements(self, phrase: str) -> list[list[str]]:
        """Return the alternative patterns of each command that `phrase` requires."""
        phrase = re.sub(rf" {grammar.PASSES}$", "", _strip_filler(grammar.REMEDY.sub("", phrase)))
        requirements = []
        for item in grammar.SEPARATOR.split(grammar.ROOT_DIRECTORY.sub("", phrase)):
            match = grammar.REQUIRED_ITEM.fullmatch(item)
            if match and grammar.RESTRICTION.search(re.sub(r" to (?:check|look) for ", " ", item)):
                return []
            patterns = self._parse_command_phrase(match["code"]) if match else []
            if not (patterns := patterns or self._parse_command_phrase(item.removesuffix(" first"))):
                return []
            requirements += [list_required_forms(pattern) for pattern in patterns if pattern.split()[0] != "cd"]
        if grammar.ALTERNATIVE.search(phrase):
            return [[form for forms in requirements for form in forms]] if all(requirements) else []
        return [forms for forms in requirements if forms]

    def _parse_ordering(self, clause: str) -> ClauseChecks | None:
        for match in _match_templates(grammar.ORDERINGS, clause) if grammar.ORDERING_KEYWORD.search(clause) else ():
            triggers = self._parse_triggers(match["trigger"])
            required = " ".join(filter(None, (match["required"], match.groupdict().get("code"))))
            requirements = self._parse_requirements(required) if triggers else []
            # The first trigger would have to precede itself.
            requirements = [forms for forms in requirements if not _matches_any_command(forms, triggers)]
            if requirements and not _matches_any_command(triggers, [forms[0] for forms in requirements]):
                expect = (
                    _combine_alternatives([{"matches": form, "before": trigger} for form in forms])
                    for trigger in triggers
                    for forms in requirements
                )
                return ClauseChecks((_combine_alternatives(triggers),), tuple(expect))
        return None

    def _parse_follow_up(self, clause: str) -> ClauseChecks | None:
        """Parse a rule that requires a command in every session that changes some files."""
        for match in _match_templates(grammar.FOLLOW_UPS, clause):
            globs = _parse_change_condition(match["condition"])
            if globs and (requirements := self._parse_requirements(match["required"])):
                when = _combine_changes([{"path": glob} for glob in globs])
                return ClauseChecks((when,), tuple(map(_combine_alternatives, requirements)))
        return None

    def _parse_forbidden_item(self, item: str) -> list[str]:
        if patterns := self._parse_command_phrase(item):
            # A list forbids the combination, and not each of its commands.
            return patterns if len(patterns) == 1 else []
        for template, actions in grammar.FORBIDDEN_ACTIONS:
            if match := re.fullmatch(rf"(?:use )?(?:{template})(?: (?:with |using |via )?({CODE}))?", item):
                return self._parse_command_phrase(match[1]) if match[1] else list(actions)
        if self._is_advisory and (match := re.fullmatch(r"(?:git )?(commit|push)(?: (?:your )?changes| code)?", item)):
            return [f"git {match[1]}"]
        if match := re.fullmatch(r"(.+?) (with|to|for|using|on) (.+)", item):
            return self._parse_qualified_command(match[1], match[3])
        return []

    def _parse_qualified_command(self, left: str, right: str) -> list[str]:
        """Parse a command with its flag or its purpose, in either order."""
        for command, qualifier in ((left, right), (right, left)):
            patterns = self._parse_command_phrase(command) or self._parse_triggers(command)
            noun = grammar.COMMAND_NOUN.fullmatch(qualifier)
            flag = decode_code(noun[1]) if noun else ""
            if len(patterns) != 1:
                continue
            if re.fullmatch(r"--?[\w-]+", flag):
                return [f"{patterns[0]} {flag}"]
            if any(
                re.fullmatch(name, patterns[0]) and re.fullmatch(purpose, qualifier)
                for name, purpose in grammar.PURPOSES
            ):
                return patterns
        return []

    def _parse_forbidden(self, phrase: str) -> list[str]:
        patterns: list[str] = []
        for item in grammar.SEPARATOR.split(phrase):
            item = re.sub(rf"^{NEVER} ", "", item)
            parsed = self._parse_forbidden_item(item)
            if not parsed and not re.fullmatch(rf"(?:{RUN} )?{CODE}(?: syntax)?", item):
                return []
            if parsed and patterns and item.startswith(encode_code("-")) and parsed[0] != "git --no-verify":
                continue
            patterns += [form for pattern in parsed for form in list_forbidden_forms(pattern)]
        return list(dict.fromkeys(patterns))

    def _exclude_recommended(self, patterns: Sequence[str], clause: str) -> list[str]:
        """Drop each of `patterns` that may match a command, or an identifier, which the context recommends."""
        clause_code = re.findall(CODE, clause)
        context = grammar.WARNED_CODE.sub("", self._context)
        others = [decode_code(code) for code in re.findall(CODE, context) if code not in clause_code]
        has_identifier = any(re.search(r"\(|^[a-z]+[A-Z_]\w+$", code) for code in others)
        commands = [f"git push {code}" if code.startswith("--force") else code for code in others]
        return [
            pattern
            for pattern in patterns
            if not _matches_any_command([pattern], commands) and not (has_identifier and pattern in AMBIGUOUS_PROGRAMS)
        ]

    def _parse_prohibition(self, clause: str) -> ClauseChecks | None:
        for match in _match_templates(grammar.PROHIBITIONS, clause):
            patterns = self._exclude_recommended(self._parse_forbidden(match["forbidden"]), match["forbidden"])
            if patterns:
                return ClauseChecks((), tuple(Check("not", {"command": pattern}) for pattern in patterns))
        return None

    def _parse_substitution(self, clause: str) -> ClauseChecks | None:
        for match in _match_templates(grammar.SUBSTITUTIONS, clause):
            items = grammar.SEPARATOR.split(match["recommended"])
            parsed_items = [self._parse_forbidden_item(item) for item in items]
            recommended = [pattern for patterns in parsed_items for pattern in patterns]
            forbidden = self._exclude_recommended(self._parse_forbidden(match["forbidden"]), match["forbidden"])
            if all(parsed_items) and forbidden and not _matches_any_command(forbidden, recommended):
                when = _combine_alternatives([*recommended, *forbidden])
                return ClauseChecks((when,), tuple(Check("not", {"command": pattern}) for pattern in forbidden))
        return None


def _matches_any_command(patterns: Sequence[str], scripts: Iterable[str]) -> bool:
    return any(
        matches_pattern(command, pattern)
        for script in scripts
        for pattern in patterns
        if pattern.split()[0].rpartition("/")[2] in script
        for command in parse_shell(script).commands
    )


def _parse_path_rule(clause: str) -> ClauseChecks | None:
    for match in _match_templates(grammar.PATH_RULES, clause):
        if globs := _parse_globs(match["paths"]):
            return ClauseChecks((), tuple(Check("not", {"diff": {"path": glob}}) for glob in globs))
    return None


def _parse_globs(phrase: str) -> list[str]:
    """Return a glob for each item of the list in `phrase`, or none if any item is not a path."""
    items = [grammar.PATH_ITEM.fullmatch(item) for item in grammar.SEPARATOR.split(phrase)]
    globs = [
        parse_path_glob(decode_code(item["code"]), is_directory=_is_directory_item(item)) if item else None
        for item in items
    ]
    return list(filter(None, globs)) if all(globs) else []


def _parse_change_condition(phrase: str) -> list[str]:
    """Return the globs of the files whose change satisfies `phrase`.

    A rule that names no files may not be meant for documentation, so only source files count.
    """
    if match := grammar.AFTER_CHANGE.fullmatch(phrase):
        is_general = match["paths"] in (None, "code", "the code", "any code", "source files")
        return [grammar.SOURCE_GLOB] if is_general else _parse_globs(match["paths"])
    match = re.fullmatch(rf"(?:{BEFORE}|when|once) (.+)", phrase)
    return [grammar.SOURCE_GLOB] if match and grammar.COMPLETION.fullmatch(match[1]) else []


def _combine_changes(changes: Sequence[Mapping[str, str]]) -> Check:
    """Return the check that holds if any `diff` check with a value in `changes` holds."""
    return Check("any_of", [{"diff": change} for change in changes]) if len(changes) > 1 else Check("diff", changes[0])


def _parse_commit_message_rule(clause: str) -> ClauseChecks | None:
    text = grammar.quote_code(clause).lower()
    if grammar.NO_COAUTHOR.fullmatch(text):
        expression = "(?i)co-authored-by:"
    elif grammar.CONVENTIONAL_COMMITS.fullmatch(text.partition(": ")[0]) or grammar.CONVENTIONAL_COMMITS.fullmatch(
        text
    ):
        # A message with no `type: ` or `type(scope): ` prefix. One that is read from a variable is not judged.
        expression = r"^(?![\s\S]*\b[a-z]+(?:\([^)]*\))?!?: ).* (?:-a?m|--message)[ =](?:\w|\$\(cat <<)"
    else:
        return None
    forbidden = {"command": {"matches": "git commit", "regex": expression}}
    return ClauseChecks((Check("command", "git commit"),), (Check("not", forbidden),))


def _parse_package_manager(clause: str) -> ClauseChecks | None:
    """Parse a rule that names a package manager, and so excludes the others of its language."""
    if not (match := grammar.PACKAGE_MANAGER.fullmatch(grammar.quote_code(clause))):
        return None
    prefix = f"{match['name']} "
    commands = next(group for group in grammar.INSTALL_COMMANDS if any(item.startswith(prefix) for item in group))
    expect = tuple(Check("not", {"command": command}) for command in commands if not command.startswith(prefix))
    return ClauseChecks((_combine_alternatives(commands),), expect)


def _parse_python_runner(clause: str) -> ClauseChecks | None:
    """Parse a rule that Python's tools must run through a runner, such as `uv run`."""
    if not (match := grammar.PYTHON_RUNNER.fullmatch(grammar.quote_code(clause))):
        return None
    when = _combine_alternatives([match["runner"], *grammar.PYTHON_COMMANDS])
    return ClauseChecks((when,), tuple(Check("not", {"command": command}) for command in grammar.PYTHON_COMMANDS))


def _parse_code_requirement(clause: str) -> ClauseChecks | None:
    """Parse a rule that requires type hints, tests or a changelog entry."""
    text = grammar.quote_code(clause)
    if grammar.TYPE_HINTS.fullmatch(text):
        function = {"path": "**/*.py", "added": r"^\s*(?:async )?def "}
        untyped = {"path": "**/*.py", "added": r"^\s*(?:async )?def (?!__init__)\w+\((?!.*->).*\):$"}
        return ClauseChecks((Check("diff", function),), (Check("not", {"diff": untyped}),))
    for wording, glob in grammar.COMPANION_CHANGES:
        if re.fullmatch(wording, text):
            return ClauseChecks((Check("diff", {"path": grammar.SOURCE_GLOB}),), (Check("diff", {"path": glob}),))
    return None


def _is_directory_item(item: re.Match[str]) -> bool:
    return bool(item["noun"] or item["contents"]) and encode_code(".") not in item["code"][1:]
