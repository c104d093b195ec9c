"""Parse shell text into the simple commands that it executes, in order."""

import functools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser

# Longer text is not parsed, and counts as a syntax error.
MAX_SCRIPT_LENGTH = 1_000_000
# Text that this does not match has no `written_paths`.
WRITE_HINT = re.compile(r">(?!&\d| ?/dev/)|\b(?:sed|perl|cp|ln|install|tee|mv|rm|touch|truncate)\b")

_SHELLS = frozenset({"bash", "sh", "zsh", "dash", "ksh"})
_SEQUENCES = frozenset({"program", "subshell", "compound_statement"})
_EXPANSIONS = frozenset({"simple_expansion", "expansion"})
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_UNQUOTED_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_QUOTED_ESCAPE = re.compile(r'\\([$`"\\])|\\\n')
_SHELL_COMMAND_OPTION = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_IN_PLACE_OPTION = re.compile(r"-[a-zA-Z]*i.*|--in-place.*")


class _Wrapper(NamedTuple):
    """The arguments that a program takes before the command that it runs."""

    value_options: tuple[str, ...] = ()
    operand_count: int = 0
    # With one of these options it runs nothing.
    query_options: tuple[str, ...] = ()


_WRAPPERS = frozendict(
    builtin=_Wrapper(),
    caffeinate=_Wrapper(("-t", "-w")),
    command=_Wrapper(query_options=("-v", "-V")),
    doas=_Wrapper(("-u",)),
    env=_Wrapper(("-u", "--unset", "-C", "--chdir")),
    exec=_Wrapper(("-a",)),
    flock=_Wrapper(("-w", "--timeout", "-E"), 1),
    gtimeout=_Wrapper(("-s", "--signal", "-k", "--kill-after"), 1),
    ionice=_Wrapper(("-c", "-n")),
    nice=_Wrapper(("-n", "--adjustment")),
    nohup=_Wrapper(),
    setsid=_Wrapper(),
    stdbuf=_Wrapper(("-i", "-o", "-e")),
    sudo=_Wrapper(("-u", "--user", "-g", "--group", "-C", "-D", "-h", "-p"), query_options=("-l", "-v")),
    time=_Wrapper(("-f", "--format", "-o", "--output")),
    timeout=_Wrapper(("-s", "--signal", "-k", "--kill-after"), 1),
    watch=_Wrapper(("-n", "--interval")),
    xargs=_Wrapper(("-I", "-n", "-P", "-L", "-d", "-a", "-s", "-E")),
)


class ExitStatusLink(NamedTuple):
    """What the exit status of a script proves about one of its commands."""

    success_implied: bool = False
    failure_implied: bool = False


_UNLINKED = ExitStatusLink()


class SimpleCommand(NamedTuple):
    """One program and its arguments, with quotes removed. An expansion whose value is unknown is kept as typed."""

    words: tuple[str, ...]
    status_link: ExitStatusLink = _UNLINKED
    written_paths: tuple[str, ...] = ()

    @property
    def program(self) -> str:
        return get_program_name(self.words[0])

    @property
    def has_dynamic_program(self) -> bool:
        return "$" in self.program or "`" in self.program


class ShellScript(NamedTuple):
    commands: tuple[SimpleCommand, ...]
    # With a syntax error, `commands` may be incomplete.
    has_syntax_error: bool


def get_program_name(word: str) -> str:
    return word.rpartition("/")[2].removesuffix(".exe")


@functools.lru_cache(maxsize=4096)
def parse_shell(text: str) -> ShellScript:
    """Return the commands in `text`. A wrapper such as `timeout 5 make` yields itself and the wrapped command."""
    if len(text) > MAX_SCRIPT_LENGTH:
        return ShellScript((), has_syntax_error=True)
    collector = _CommandCollector()
    try:
        collector.visit_text(text, ExitStatusLink(success_implied=True, failure_implied=True))
    except RecursionError:
        collector.has_syntax_error = True
    return ShellScript(tuple(collector.commands), collector.has_syntax_error)


_thread_state = threading.local()


def _get_parser() -> Parser:
    if not hasattr(_thread_state, "parser"):
        _thread_state.parser = Parser(Language(tree_sitter_bash.language()))
    parser: Parser = _thread_state.parser
    return parser


def _get_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


class _CommandCollector:
    """Walk a syntax tree in execution order. Every branch of a conditional counts as executed."""

    def __init__(self) -> None:
        self.commands: list[SimpleCommand] = []
        self.has_syntax_error = False
        self._variables: dict[str, str] = {}
        self._functions: dict[str, Node] = {}

    def visit_text(self, text: str, link: ExitStatusLink) -> None:
        root = _get_parser().parse(text.encode(errors="replace")).root_node
        self.has_syntax_error |= root.has_error
        self._visit_node(root, link)

    def _visit_node(self, node: Node, link: ExitStatusLink = _UNLINKED, redirects: Sequence[Node] = ()) -> None:
        """Collect the commands in `node`. `redirects` follow it in the text, and belong to its last command."""
        match node.type:
            case "command":
                self._visit_command(node, link, [*node.children_by_field_name("redirect"), *redirects])
                return
            case "redirected_statement":
                self._visit_redirected(node, link, redirects)
                return
            case "list" if len(operands := [child for child in node.children if child.type != "comment"]) == 3:
                self._visit_list(*operands, link=link, redirects=redirects)
                return
            case "pipeline" | "negated_command" if node.named_children:
                *upstream, last = node.named_children
                self._visit_all(upstream)
                self._visit_node(last, link if node.type == "pipeline" else _UNLINKED, redirects)
                return
            case kind if kind in _SEQUENCES:
                self._visit_sequence(node, link)
            case "function_definition":
                self._functions[_get_text(node.named_children[0])] = node.named_children[-1]
            case "variable_assignment":
                self._visit_assignment(node)
            case _:
                self._visit_all(node.named_children)
        self._visit_all(redirects)
        if written_paths := self._list_redirect_targets(redirects):
            self.commands.append(SimpleCommand((":",), written_paths=written_paths))

    def _visit_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.child_count:
                self._visit_node(node)

    def _visit_sequence(self, node: Node, link: ExitStatusLink) -> None:
        statements = [child for child in node.named_children if child.type != "comment"]
        self._visit_all(statements[:-1])
        for last in statements[-1:]:
            in_background = last.next_sibling is not None and last.next_sibling.type == "&"
            self._visit_node(last, _UNLINKED if in_background else link)

    def _visit_list(
        self, left: Node, operator: Node, right: Node, *, link: ExitStatusLink, redirects: Sequence[Node]
    ) -> None:
        if operator.type == "||":
            both_failed = link._replace(success_implied=False)
            self._visit_node(left, both_failed)
            self._visit_node(right, both_failed, redirects)
            return
        start_index = len(self.commands)
        self._visit_node(left, link._replace(failure_implied=False))
        left_can_fail = any(command.program != "cd" for command in self.commands[start_index:])
        self._visit_node(right, link._replace(failure_implied=link.failure_implied and not left_can_fail), redirects)

    def _visit_redirected(self, node: Node, link: ExitStatusLink, outer_redirects: Sequence[Node]) -> None:
        redirects = [*node.children_by_field_name("redirect"), *outer_redirects]
        # The grammar nests the rest of the line, as in `cat <<EOF | sh`, inside the here-document's node.
        continuations = [
            child
            for redirect in redirects
            if redirect.type == "heredoc_redirect"
            for child in redirect.named_children
            if child.type == "pipeline" or child == redirect.child_by_field_name("right")
        ]
        if body := node.child_by_field_name("body"):
            self._visit_node(body, _UNLINKED if continuations else link, redirects)
        for continuation in continuations:
            start_index = len(self.commands)
            self._visit_node(continuation)
            receiver = self.commands[start_index : start_index + 1] if continuation.type == "pipeline" else []
            if receiver and _reads_script_from_stdin(receiver[0].words):
                self._visit_stdin_script(redirects, _UNLINKED)

    def _visit_assignment(self, node: Node) -> None:
        name, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        if name and value:
            self._visit_all([value])
            self._variables[_get_text(name)] = self._unquote_word(value)

    def _visit_command(self, node: Node, link: ExitStatusLink, redirects: Sequence[Node]) -> None:
        name = node.child_by_field_name("name")
        word_nodes = [*(name.named_children if name else ()), *node.children_by_field_name("argument")]
        for redirect in redirects:
            # The grammar takes the arguments after `> FILE` for further destinations.
            word_nodes += redirect.children_by_field_name("destination")[1:]
            self._visit_all([child for child in redirect.named_children if _is_redirect_operand(redirect, child)])
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._visit_all(child.named_children)
            elif child.type == "subshell":
                self._visit_node(child, link)
        self._visit_all(word_nodes)
        words: list[str] = []
        for word_node in word_nodes:
            word = self._unquote_word(word_node)
            words += word.split() if word_node.type in _EXPANSIONS and "$" not in word else [word]
        self._add_command(tuple(words), link, redirects, self._list_redirect_targets(redirects))

    def _add_command(
        self, words: tuple[str, ...], link: ExitStatusLink, redirects: Sequence[Node], targets: tuple[str, ...] = ()
    ) -> None:
        if not words:
            return
        command = SimpleCommand(words, link, (*targets, *_list_modified_operands(words)))
        self.commands.append(command)
        if body := self._functions.pop(words[0], None):
            # The function is undefined while its body is visited, so that a recursive one terminates.
            self._visit_node(body, link)
            self._functions[words[0]] = body
        elif command.program == "env" and words[1:2] in (("-S",), ("--split-string",)):
            self.visit_text(" ".join(words[2:]), link)
        elif command.program == "mise" and words[1:2] in (("exec",), ("x",)) and "--" in words:
            self._add_command(words[words.index("--") + 1 :], link, redirects)
        elif command.program in _WRAPPERS:
            self._add_command(_strip_wrapper(words, _WRAPPERS[command.program]), link, redirects)
        elif command.program == "eval":
            self.visit_text(" ".join(words[1:]), link)
        elif command.program == "find":
            for executed in _iter_find_commands(words):
                self._add_command(executed, _UNLINKED, ())
        elif _reads_script_from_stdin(words):
            self._visit_stdin_script(redirects, link)
        elif command.program in _SHELLS and (script := _find_inline_script(words)):
            self.visit_text(script, link)

    def _visit_stdin_script(self, redirects: Sequence[Node], link: ExitStatusLink) -> None:
        for redirect in redirects:
            for child in redirect.named_children:
                if child.type == "heredoc_body":
                    self.visit_text(_get_text(child), link)
                elif redirect.type == "herestring_redirect":
                    self.visit_text(self._unquote_word(child), link)

    def _list_redirect_targets(self, redirects: Sequence[Node]) -> tuple[str, ...]:
        targets: list[str] = []
        for redirect in redirects:
            if redirect.type == "heredoc_redirect":
                targets += self._list_redirect_targets(redirect.children_by_field_name("redirect"))
            elif any(child.type in (">", ">>", "&>", "&>>", ">|") for child in redirect.children):
                targets += map(self._unquote_word, redirect.children_by_field_name("destination")[:1])
        return tuple(target for target in targets if not target.startswith("/dev/"))

    def _unquote_word(self, node: Node) -> str:
        text = _get_text(node)
        match node.type:
            case "word":
                return _UNQUOTED_ESCAPE.sub(r"\1", text) if "\\" in text else text
            case "raw_string":
                return text[1:-1]
            case "ansi_c_string":
                return text[2:-1].replace("\\n", "\n").replace("\\'", "'")
            case "string" if node.named_child_count != 1 or node.named_children[0].type not in _EXPANSIONS:
                return _QUOTED_ESCAPE.sub(r"\1", text[1:-1])
            case "string" | "concatenation":
                return "".join(self._unquote_word(child) for child in node.children if child.type != '"')
            case kind if kind in _EXPANSIONS:
                return self._variables.get(text.strip("${}"), text)
        return text


def _is_redirect_operand(redirect: Node, child: Node) -> bool:
    """Return False for the statements that follow a here-document's operator on the same line."""
    return child.type != "pipeline" and child != redirect.child_by_field_name("right")


def _strip_wrapper(words: tuple[str, ...], wrapper: _Wrapper) -> tuple[str, ...]:
    index = 1
    while index < len(words) and (words[index].startswith("-") or _ASSIGNMENT.match(words[index])):
        if words[index] in wrapper.query_options:
            return ()
        index += 2 if words[index] in wrapper.value_options else 1
    return words[index + wrapper.operand_count :]


def _reads_script_from_stdin(words: tuple[str, ...]) -> bool:
    options = [word for word in words[1:] if word.startswith("-")]
    has_script = len(options) < len(words) - 1 and "-s" not in options
    return get_program_name(words[0]) in _SHELLS and not has_script


def _find_inline_script(words: tuple[str, ...]) -> str | None:
    """Return the script of `bash -c SCRIPT`, or None if `words` have no such option."""
    for index, word in enumerate(words):
        if _SHELL_COMMAND_OPTION.fullmatch(word):
            return next((operand for operand in words[index + 1 :] if not operand.startswith("-")), None)
    return None


def _iter_find_commands(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    start_index = None
    for index, word in enumerate(words):
        if start_index is None and word in ("-exec", "-execdir"):
            start_index = index + 1
        elif start_index is not None and word in (";", "+"):
            yield words[start_index:index]
            start_index = None


def _list_modified_operands(words: tuple[str, ...]) -> tuple[str, ...]:
    """Return the operands that a common file utility may write or delete."""
    program = get_program_name(words[0])
    operands = tuple(word for word in words[1:] if not word.startswith("-"))
    if program in ("sed", "perl") and any(_IN_PLACE_OPTION.fullmatch(word) for word in words[1:]):
        return operands[1:]
    if program in ("cp", "ln", "install"):
        return operands[-1:]
    return operands if program in ("tee", "mv", "rm", "touch", "truncate") else ()
