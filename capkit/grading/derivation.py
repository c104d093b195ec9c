"""Derive checks from the prose of a rule, with no model. A rule whose context may restrict it gets no check."""

import functools
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from capkit.grading.command_patterns import is_program
from capkit.grading.rule_grammar import (
    BEFORE,
    CODE,
    EDIT,
    FORBIDDEN,
    NEVER,
    RUN,
    encode_code,
    normalize_prose,
)
from capkit.grading.rule_parser import ClauseParser
from capkit.library.capability import Check
from capkit.text.sentences import Block, parse_blocks, split_sentences

# Longer sentences are not parsed, which bounds the backtracking of the grammar.
MAX_SENTENCE_LENGTH = 600

_RULE_KEYWORD = re.compile(
    r"n[o'’]t\b|never|\bno\b|before|prior to|ahead of|instead|rather|place of|forbid|prohibit|banned|disallow|limits"
    r"|only|preced|require|first|refrain|leave|pre-|wrong|bad|❌|🚫|after|then|when|every time|once|if you|away"
    r"|clear of|needs|avoid|neither|conventional"
)
_SUBJECT_KEYWORD = re.compile(
    r"push|amend|stash|rebas|commit|pull request|--no-|--force|(?:skip|bypass).{1,20}hooks|git |npm|yarn|pip |grep"
    r"|edit|modif|touch|(?:not|n't|never) (?:\w+ )?(?:change|alter|write to)|read-only|limits|alone|protected"
    r"|except|import|`|enums|print|exports|co-?author"
)
_PROGRAM_CANDIDATE = re.compile(r"(?:`|\b(?i:use|uses|run|not|no) |\n(?:\$ )?)([\w./-]*\w)")
_SINGLE_LINE = re.compile(r"([-*+] +)?((?!```)[A-Za-z`]+.*|\*\*\w.*)\n*")
_SENTENCE_BOUNDARY = re.compile(r"[.!?;]\S*\s+\S|\n")
_CLAUSE_BOUNDARY = re.compile(
    rf" ?[—–→] ?| --? | -> |,? (?=because |since |so that |as (?:it|they|this) )"
    rf"|, (?=(?:it|it's|they|this|that|which|as|so|even|not even|including|otherwise|or else|use|prefer|make"
    rf"|create|just|to|always)\b)"
    rf"|,? and (?={NEVER} (?!use |run ))|, (?=never amend)"
)
_ORDERING_PAIR = re.compile(rf"({RUN} .+? {BEFORE} .+?)(?:,? and|,) (?:{RUN} )?({CODE} {BEFORE} .+)")
# These phrases contain a word of `_EXEMPTION` or `_CONDITION`, but only give a reason or an alternative.
_HARMLESS_REMARK = re.compile(
    r"\bonly (?:takes|needs|costs)\b|\btakes only\b|^(?:for|when) [\w ]+, (?=(?:use|prefer) (?!it\b))|^or (?=ci |the )"
    rf"|^or (?=with {CODE}$)"
    r"|\bexception (?:types?|class(?:es)?|handl\w+)"
)
_PARENTHESIS = re.compile(r" ?\(([^()]*)\)")
_SCOPE = re.compile(
    r"\b(?:if|when|whenever|while|during|unless|except|exceptions?|only|without|until|after|optional\w*|examples?|e\.g"
    r"|recommend\w*|suggest\w*|prefer(?:red|ably)?|consider|ideally|tips?|usually|generally|sometimes|avoid|myths?"
    r"|ci|windows|macos|linux|production|releas\w+|deploy\w*|maintainers?|humans?|legacy|deprecated|old|outdated"
    r"|mistakes?|anti-?patterns?|bad|wrong|incorrect|troubleshooting|for|dockerfiles?|scripts|frontend|backend)\b"
    r"|^(?:in|on|inside|within) |\b(?:main|master|develop)$|(?:main|protected|shared) branch|branch protection"
)
_UNIVERSAL_SCOPE = re.compile(
    r"\bfor (?:(?:ai|coding|all) )*(?:agents?|assistants?|claude(?: code)?|codex|gemini|contributors|this \w+)"
    r"|\b(?:(?:when|while) )?(?:working )?(?:in|on|with) this (?:repo|repository|project|codebase)"
    r"|(?:when|while) (?:committing|using git|working with git)$|(?:no|without) exceptions?"
    r"|^git (?:&|and) ci$|^in particular"
)
_EXEMPTION = re.compile(
    r"\b(?:unless|except|exceptions?|exempt\w*|fine|ok|okay|(?<!not )(?:allowed|permitted|acceptable)|optional\w*|only"
    r"|(?<!not )(?<!never )(?<!n't )skip\w*|appl(?:y|ies)|however|but|ask\w*|approv\w+|permission"
    r"|confirm\w*|last resort"
    r"|(?:you|we) (?:may|can)(?![\w']| not)|feel free|not (?:needed|required|necessary)|no need|fall ?back|possible"
    r"|usually|generally|ideally|preferably|other than|apart from)\b"
)
_CONDITION = re.compile(r"^(?:if|whe[nr]\w*|while|during|until|without|for|in|on|from|at least|e\.g|especially|or)\b")
_HARMLESS_CONDITION = re.compile(
    r"(?:if|when) (?:\S+ ){1,3}(?:fails?|reports|finds|complains)\b|if you (?:need|want) to (?!use "
    r"|run )[^,]+, (?!use it|do)"
)
_INDEPENDENT_RULE = re.compile(rf"(?:{NEVER}|always) (?!.*\b(?:it|this|that|them)\b)")
_LIST_REFERENCE = re.compile(
    r" ?\b(?:(?:any|all|each) of )?(?:the following|these|this)(?: (?:git|shell))?"
    r"(?: (?:commands?|checks?|steps|files|paths|directories|things))?(?: in (?:order|sequence))?"
)
_BAD_COLUMN = re.compile(
    rf"(?:{NEVER}|{FORBIDDEN}|not|instead of|wrong|bad|incorrect)(?: (?:use|run|do|this|command))*"
)
_GOOD_COLUMN = re.compile(
    r"(?:always|do|use|(?:what to |commands? to |must )?run|instead|correct|good|right)(?: (?:use|run|this|instead))*|"
)
_AFTER_CHANGES = re.compile(r"(after (?:making |any |every )*(?:code )?changes?)(?:,? (?:always )?run)?:?")
_GENERATED_PATH = re.compile(rf"((?:the )?(?:files (?:in|under) )?{CODE}(?: \w+)?) (?:is|are) (?:auto-?)?generated\b")


class DerivedCheck(NamedTuple):
    sentence: str
    when: tuple[Check, ...]
    expect: tuple[Check, ...]


class _LeadIn(NamedTuple):
    """What a heading or an introductory sentence means for the list or the code block below it."""

    # Makes a clause of an item that starts with a verb. None if such an item is independent.
    verb_prefix: str | None = None
    # Makes a clause of an item that starts with code.
    code_prefix: str | None = None
    is_restricted: bool = False

    @property
    def is_negative(self) -> bool:
        return (self.code_prefix or "").startswith("never")


_INDEPENDENT = _LeadIn()
_RESTRICTED = _LeadIn(is_restricted=True)


class _Statement(NamedTuple):
    """A sentence, table row or line of code, with normalized text."""

    source: str
    text: str
    preceding: Sequence[str] = ()
    following: Sequence[str] = ()
    # Applies only if the statement starts a list item, or is a line of code.
    lead_in: _LeadIn = _INDEPENDENT


def derive_checks(
    text: str, headings: Sequence[str] = (), project_commands: Container[str] = (), *, include_advisory: bool = False
) -> list[DerivedCheck]:
    """Return the checks for the unambiguous rules in `text`, which is one Markdown fragment.

    `headings` are the headings and lead-ins above it, outermost first. `project_commands` are the program names and
    script paths that count as commands, besides the common ones. `include_advisory` adds the checks of preferences
    and documented commands. A guard can measure those, but a session that fails one need not have broken the rule.
    """
    lowercase = " ".join([text, *headings[-1:]]).lower()
    if not include_advisory and not (
        _RULE_KEYWORD.search(lowercase) and _mentions_subject(text, lowercase, project_commands)
    ):
        return []
    lead_in = _parse_headings(tuple(headings))
    derived: list[DerivedCheck] = []
    for statement in () if lead_in.is_restricted else _iter_statements(_parse_fragment(text), lead_in):
        if len(statement.text) <= MAX_SENTENCE_LENGTH:
            checks = _derive_statement(statement, project_commands, is_advisory=include_advisory)
            derived += [check for check in checks if check not in derived]
    return derived


def _mentions_subject(text: str, lowercase: str, project_commands: Container[str]) -> bool:
    """Return True if the fragment names a Git action, an edit or a program."""
    if _SUBJECT_KEYWORD.search(lowercase):
        return True
    return any(is_program(word, project_commands) for word in _PROGRAM_CANDIDATE.findall(text))


def _parse_fragment(text: str) -> list[Block]:
    if line := _SINGLE_LINE.fullmatch(text):
        return [Block("p", ("bullet_list",) if line[1] else (), line[2], starts_list_item=bool(line[1]))]
    return parse_blocks(text)


def _is_scope(text: str) -> bool:
    return _SCOPE.search(_UNIVERSAL_SCOPE.sub("", text)) is not None


def _is_exemption(text: str) -> bool:
    """Return True if `text`, which follows a rule, may exempt some cases from it."""
    text = _HARMLESS_REMARK.sub("", _UNIVERSAL_SCOPE.sub("", text))
    if _INDEPENDENT_RULE.match(text):
        return False
    return bool(_EXEMPTION.search(text) or (_CONDITION.match(text) and not _HARMLESS_CONDITION.match(text)))


@functools.lru_cache(maxsize=1024)
def _parse_headings(headings: tuple[str, ...]) -> _LeadIn:
    lead_in = _INDEPENDENT
    for heading in headings:
        text = normalize_prose(heading.strip().lstrip("#"))
        # A document's title names the project or the audience after `for`.
        lead_in = _parse_lead_in(text.partition(" for ")[0] if heading.startswith("# ") else text, lead_in)
    return lead_in


def _parse_lead_in(text: str, outer: _LeadIn) -> _LeadIn:
    if outer.is_restricted:
        return _RESTRICTED
    if match := _AFTER_CHANGES.fullmatch(text):
        return _LeadIn(f"{match[1]},", f"{match[1]}, run")
    if re.fullmatch(r"(?:commands to )?avoid(?: these commands)? (?:at all costs|entirely|completely):?", text):
        return _LeadIn(code_prefix="never run")
    if _is_scope(text):
        return _RESTRICTED
    text = re.sub(r"^(?:\d+\. |\w+: )?(?:(?:you|always|must(?! n)|please|things to|things you|what) )*", "", text)
    text = _LIST_REFERENCE.sub("", text.rstrip(": ")).strip()
    if re.fullmatch(
        rf"(?:(?:generated )?files,? (?:you |to |[—-] )?)?{NEVER} (?:to )?{EDIT}(?: generated(?: files)?)?"
        r"(?: by hand| manually| directly)?|(?:protected|read-only) files",
        text,
    ):
        return _LeadIn(code_prefix="never edit")
    if re.fullmatch(rf"(?:{NEVER}|don'ts|not to)(?: do)?", text):
        return _LeadIn("never", "never run")
    if re.fullmatch(
        rf"(?:commands (?:you |to )?)?{NEVER} {RUN}|(?:are )?{FORBIDDEN}(?: (?:git |shell )?commands)?", text
    ):
        return _LeadIn(code_prefix="never run")
    text = re.sub(r"^pre-(commit|push) (?:checklist|checks|steps|requirements)$", r"before \1", text)
    instruction = r"(?:(?:always|you must|run|do|execute|must pass|required|checks|checklist)\b ?)*"
    if match := re.fullmatch(rf"{instruction}{BEFORE} (.+?),? ?{instruction}", text):
        return _LeadIn(f"before {match[1]},", f"before {match[1]}, run")
    if outer.is_negative:
        return _RESTRICTED
    return outer if re.fullmatch(instruction, text) else _INDEPENDENT


def _iter_statements(blocks: Sequence[Block], heading: _LeadIn) -> Iterator[_Statement]:
    sentences = [_split_block(block) for block in blocks]
    texts = [[normalize_prose(sentence) for sentence in block_sentences] for block_sentences in sentences]
    if any(re.match(r"exceptions?\b", text) for block_texts in texts for text in block_texts):
        return
    # The last paragraph at each depth, as the lead-in of the blocks below it.
    lead_ins: dict[int, _LeadIn] = {}
    header: list[str] = []
    for index, block in enumerate(blocks):
        depth = len(block.containers)
        lead_ins = {level: item for level, item in lead_ins.items() if level < depth + (block.kind != "p")}
        lead_in = lead_ins[max(lead_ins)] if lead_ins else heading
        following = _list_following_texts(blocks, texts, index)
        header = header if block.kind == "tr" else []
        if lead_in.is_restricted:
            continue
        if block.is_code:
            yield from _iter_code_statements(block, lead_in, following)
        elif block.kind == "tr" and not header:
            header = _split_row(block.source)
        elif block.kind == "tr":
            yield from _iter_row_statements(block.source, header, following)
        elif block.kind != "raw" and texts[index]:
            rule_text = texts[index]
            for position, (source, text) in enumerate(zip(sentences[index], rule_text, strict=True)):
                applies = position == 0 and (block.starts_list_item or not lead_in.is_negative)
                context = (rule_text[:position], [*rule_text[position + 1 :], *following])
                yield _Statement(source, text, *context, lead_in if applies else _INDEPENDENT)
            has_condition = any(map(_introduces_scope, rule_text))
            lead_ins[depth] = _RESTRICTED if has_condition else _parse_lead_in(rule_text[-1], lead_in)


def _split_block(block: Block) -> list[str]:
    if block.is_code or block.kind == "tr":
        return []
    if _SENTENCE_BOUNDARY.search(block.source):
        return [sentence.text for sentence in split_sentences(block.source)]
    return [block.source.strip()]


def _list_following_texts(blocks: Sequence[Block], texts: Sequence[Sequence[str]], index: int) -> list[str]:
    """Return the first sentence of each later block that is not a sibling of the block at `index`, up to 3."""
    depth = len(blocks[index].containers)
    following: list[str] = []
    has_sibling = False
    for block, block_texts in zip(blocks[index + 1 : index + 30], texts[index + 1 : index + 30], strict=True):
        has_sibling |= block.starts_list_item and len(block.containers) <= depth
        if not has_sibling or not block.containers:
            following += block_texts[:1]
    return following[:3]


def _iter_code_statements(block: Block, lead_in: _LeadIn, following: Sequence[str]) -> Iterator[_Statement]:
    if not re.fullmatch(r"code ?(?:bash|sh|shell|zsh|console|text)?", block.kind):
        return
    lines = [line.partition("#") for line in block.source.replace("\\\n", " ").splitlines()]
    if not lead_in.code_prefix:
        yield from _iter_labelled_commands(lines)
        return
    comments = [comment.lower().strip() for _, _, comment in lines if comment]
    if any(lead_in.is_negative or _is_scope(comment) or _is_exemption(comment) for comment in comments):
        return
    for code, _, _ in lines:
        if code.strip():
            yield _Statement(code.strip(), encode_code(code), (), following, lead_in)


def _iter_labelled_commands(lines: Sequence[tuple[str, str, str]]) -> Iterator[_Statement]:
    """Yield "LABEL: CODE" for each of `lines` that has a comment at its end, or on the line above."""
    for (previous_code, _, previous_comment), (code, _, comment) in pairwise([("", "", ""), *lines]):
        label = comment or ("" if previous_code.strip() else previous_comment)
        if code.strip() and re.fullmatch(r"(?i)[a-z -]+", label) and not _RULE_KEYWORD.search(label.lower()):
            yield _Statement(code.strip(), f"{label.lower().strip()}: {encode_code(code)}")


def _split_row(row: str) -> list[str]:
    return [normalize_prose(cell) for cell in re.split(r"(?<!\\)\|", row.strip().strip("|"))]


def _find_prohibition_column(cells: Mapping[str, str]) -> str | None:
    """Return the header of the column that forbids the command in the first column, as `| `find` | Never |` does."""
    first, *others = cells
    if not re.fullmatch(CODE, cells[first]):
        return None
    for name in others:
        is_policy = re.fullmatch(r"policy|rule|status|(?:allowed|permitted)\??", name)
        is_refusal = cells[name] == "no" and name.startswith(("allowed", "permitted"))
        if is_policy and (is_refusal or re.fullmatch(rf"{NEVER}(?: {RUN})?(?: it)?|{FORBIDDEN}", cells[name])):
            return name
    return None


def _iter_row_statements(row: str, header: Sequence[str], following: Sequence[str]) -> Iterator[_Statement]:
    cells = dict(zip(header, _split_row(row), strict=False))
    bad = next((cells.pop(name) for name in list(cells) if _BAD_COLUMN.fullmatch(name)), None)
    good = next((cells.pop(name) for name in list(cells) if _GOOD_COLUMN.fullmatch(name)), None)
    if len(cells) > 1 and not bad and (prohibition := _find_prohibition_column(cells)):
        del cells[prohibition]
        bad = cells.pop(next(iter(cells)))
    trigger = next((cells.pop(name) for name, cell in list(cells.items()) if "before" in (name, cell[:6])), None)
    if any(_is_scope(name) or _is_scope(cell) for name, cell in cells.items()):
        return
    others = [*cells.values(), *following]
    if bad:
        good_command = re.sub(rf"^{RUN} ", "", good or "")
        text = f"use {good_command} instead of {bad}" if re.fullmatch(CODE, good_command) else f"never {bad}"
        yield _Statement(row.strip(), text, (), [good or "", *others])
    elif trigger:
        text = f"before {trigger.removeprefix('before ')}, {good or cells.get('command', '')}"
        yield _Statement(row.strip(), text, (), others)
    else:
        for cell in [*cells.values(), ": ".join(cells.values())] if len(cells) == 2 else cells.values():
            yield _Statement(row.strip(), cell, (), others)


def _split_clauses(text: str, *, is_advisory: bool) -> tuple[list[str], list[str]]:
    """Return the clauses of `text`, and its parenthetical remarks."""
    text = re.sub(rf"\(({CODE})\)", r"\1", text)
    text = re.sub(rf"\((?:no|i\.e\.,?|via|with|using) ({CODE})\)", r"\1", text)
    text = re.sub(r" \(((?:not(?! even)|never|instead of) [^()]*)\)", r", \1", text)
    text = re.sub(rf"^(use {CODE}) for (?:everything|all \w+|package management)", r"\1", text)
    text = re.sub(rf"^({CODE}) ?(?:[—–]|- )\s*(?=[a-z -]+$)", r"\1: ", text) if is_advisory else text
    if pair := _ORDERING_PAIR.fullmatch(text):
        text = f"{pair[1]} — run {pair[2]}"
    # The comma after a leading condition does not end a clause.
    main_text = re.sub(rf"^((?:{BEFORE}|after|when\w*) [^,]+), (?=always |make sure |just )", r"\1: ", text)
    return _CLAUSE_BOUNDARY.split(_PARENTHESIS.sub("", main_text)), _PARENTHESIS.findall(text)


def _iter_readings(clause: str, lead_in: _LeadIn, preceding: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each way to read `clause` as a rule, with the text that the reading leaves after it."""
    label, colon, rest = clause.partition(": ")
    for text, remainder in ((clause, []), (label, [rest]), (rest, [])) if colon else ((clause, []),):
        if text is rest and _is_scope(label):
            return
        prefix = lead_in.code_prefix if re.match(CODE, text) else lead_in.verb_prefix
        if prefix and not (text is rest and lead_in.is_negative):
            yield f"{prefix} {text}", remainder
        if not lead_in.is_negative or re.match(NEVER, text):
            yield text, remainder
        subject = _GENERATED_PATH.match(preceding[-1] if preceding else label)
        if subject and (
            verb := re.match(rf"(?:so )?({NEVER} {EDIT})(?: it| them)?(?: by hand| manually| directly)?$", text)
        ):
            yield f"{verb[1]} {subject[1]}", remainder


def _derive_statement(
    statement: _Statement, project_commands: Container[str], *, is_advisory: bool
) -> Iterator[DerivedCheck]:
    clauses, remarks = _split_clauses(statement.text, is_advisory=is_advisory)
    context = " ".join([*statement.preceding, statement.text, *statement.following])
    parser = ClauseParser(project_commands, context, is_advisory=is_advisory)
    for index, clause in enumerate(clauses):
        preceding = [*statement.preceding, *clauses[:index]]
        for text, remainder in _iter_readings(clause, _INDEPENDENT if index else statement.lead_in, preceding):
            if not (checks := parser.parse_clause(text)):
                continue
            following = [*remarks, *remainder, *clauses[index + 1 :], *statement.following]
            is_restricted = any(map(_is_scope, clauses[:index])) or any(map(_introduces_scope, statement.preceding))
            if not is_restricted and not any(map(_is_exemption, following)):
                yield DerivedCheck(statement.source, *checks)
            break


def _introduces_scope(text: str) -> bool:
    is_label = text.count(" ") < 3 and _is_scope(text) and not _AFTER_CHANGES.fullmatch(text)
    return is_label or bool(_CONDITION.match(_UNIVERSAL_SCOPE.sub("", text)) or re.search(r"\bappl(?:y|ies)\b", text))
