"""Convert the commands, paths and code that a rule names into patterns of the check language."""

import re
import shlex
from collections.abc import Container, Sequence


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_PYTHON_TOOLS = _split_names(
    "alembic bandit black flake8 isort mkdocs mypy nox pre-commit prek pylint pyright pytest ruff tox ty unittest"
)
_NODE_TOOLS = _split_names("biome eslint jest mocha nx oxlint playwright prettier prisma tsc turbo vitest")
_RUBY_TOOLS = _split_names("rails rake rspec rubocop")
# These names denote a program even outside a code span.
_DISTINCT_PROGRAMS = _split_names(
    """ack ag apt apt-get awk bazel brew bun bunx cargo chmod chown cmake composer conda curl docker docker-compose fd
    gh git gofmt gofumpt goimports golangci-lint gradle gradlew grep helm jj killall kubectl mise mvn mvnw npm npx pdm
    pip pip3 pipenv pipx pkill pnpm pnpx podman poetry psql rg ripgrep rm rsync rustfmt scp sed shellcheck ssh sudo
    terraform uv uvx virtualenv wget xcodebuild yarn"""
).union(_PYTHON_TOOLS, _NODE_TOOLS, _RUBY_TOOLS) - {"black", "unittest", "rails"}
# These names are also English words, languages or common identifiers.
AMBIGUOUS_PROGRAMS = _split_names(
    """bash black bundle cat cd cp dart deno dotnet find flutter go hatch just ls make mix mv node python python3 rails
    sh swift task"""
)
_TASK_RUNNERS = _split_names("bun just make mise npm pnpm rake task yarn")
_SUBCOMMANDS = _split_names(
    """add am apply build check checkout cherry-pick ci clean clippy commit create deploy destroy exec fetch fmt format
    generate install lint merge pr publish pull push rebase reset restore revert run stash switch sync tag test tidy
    update upgrade vet"""
)
_RUNNER = re.compile(
    r"(?:(?:uv|poetry|pdm|hatch|pipenv) run|uvx|npx|bunx|(?:pnpm|npm|yarn|bundle) exec|python3? -m)(?: -\S+)* (?=\S)"
)
_PYTHON_RUNNERS = ("uv run", "uvx", "poetry run", "pdm run", "hatch run", "pipenv run", "python -m", "python3 -m")
_NODE_RUNNERS = ("npx", "npm exec", "pnpm", "yarn", "bun", "bunx")
_SCRIPT_RUNNERS = frozendict(
    py=("python", "python3", "uv run", "poetry run"), js=("node", "bun"), mjs=("node", "bun"), sh=("bash", "sh", "zsh")
)
_INTERPRETERS = _split_names("bash node python python3 sh zsh")
_FLAG_COMMANDS = frozendict(
    {"--no-verify": "git", "--no-gpg-sign": "git", "--amend": "git commit", "--force-with-lease": "git push"}
)
_ALIASES = frozendict(
    {
        "git push --force": ("git push -f",),
        "git push -f": ("git push --force",),
        "npm install": ("npm i",),
        "pip": ("pip3",),
        "pip install": ("pip3 install",),
    }
)
_LITERAL_WORD = re.compile(r"[\w@%+=:,./~^-]+")
_PLACEHOLDER = re.compile(r"\.\.\.$(?<!/\.\.\.)|path/to|\b(?:foo|bar|xxx|your|my)(?:\b|_)|^[A-Z_]{3,}$(?<!HEAD)")
_ASSIGNMENT = re.compile(r"[A-Z_]+=")
_SCRIPT_PATH = re.compile(r"\./[\w./-]*\w|[\w./-]+\.sh|(?:bin|scripts?)/[\w-]+")
_SUBCOMMAND_WORD = re.compile(r"[a-z][\w:-]*")
_PATH = re.compile(r"(?:\./|/)?([\w.*@-]+(?:/[\w.*@-]+)*)(/?)")
# The start of a line, up to its first comment or string.
_OUTSIDE_COMMENT = r"^(?!\s*\*)[^#/'\"`]*"
_FILE_NAME = re.compile(
    r"(?:\.(?:c|cc|cfg|cpp|cs|css|csv|dart|env|go|h|html|ini|java|jsx?|json|kt|lockb?|mdx?|mjs|mod|php|proto|pyi?|rb|rs"
    r"|sh|snap|sql|sum|svg|swift|toml|tsx?|txt|xml|ya?ml)|^\.[\w.-]+|^(?:Makefile|Dockerfile|LICENSE|CODEOWNERS))$"
)


def parse_commands(code: str, project_commands: Container[str]) -> list[str]:
    """Return a pattern for each command of the `&&` list in `code`, or none if any is unknown or not literal."""
    if code in _FLAG_COMMANDS:
        return [f"{_FLAG_COMMANDS[code]} {code}"]
    patterns = []
    for command in code.removeprefix("$ ").split("&&"):
        words = command.split()
        if not words or not all(_LITERAL_WORD.fullmatch(word) and not _PLACEHOLDER.search(word) for word in words):
            return []
        if not is_program(words[0], project_commands):
            return []
        patterns.append(shlex.join(words))
    return patterns


def is_program(word: str, project_commands: Container[str]) -> bool:
    if _ASSIGNMENT.match(word):
        return False
    is_common = word in _DISTINCT_PROGRAMS or word in AMBIGUOUS_PROGRAMS or _SCRIPT_PATH.fullmatch(word) is not None
    return is_common or word in project_commands


def is_unquoted_command(text: str) -> bool:
    """Return True if `text`, which is prose outside a code span, can only be read as a command."""
    program, *arguments = text.split() or [""]
    if not arguments:
        return program in _DISTINCT_PROGRAMS or program in ("find", "black") or program in _FLAG_COMMANDS
    if program not in _DISTINCT_PROGRAMS and program not in AMBIGUOUS_PROGRAMS:
        return False
    if arguments[0] == "run" and len(arguments) == 2:
        return True
    return all(word in _SUBCOMMANDS or re.search(r"^-|\w:\w|^\.", word) for word in arguments)


def list_forbidden_forms(pattern: str) -> list[str]:
    """Return `pattern` and the patterns that are exact synonyms of it."""
    return [pattern, *_ALIASES.get(pattern, ())]


def list_required_forms(pattern: str) -> list[str]:
    """Return the patterns that count as running `pattern`, or none if they cannot be enumerated.

    Options and operands are dropped, since their order and spelling can vary without changing the command.
    """
    runner = _RUNNER.match(pattern)
    program, *arguments = pattern[runner.end() if runner else 0 :].split()
    if arguments and (
        (program in _INTERPRETERS and "." in arguments[0])
        or (program in ("pnpm", "yarn") and arguments[0] in _NODE_TOOLS)
    ):
        program, *arguments = arguments
    subcommands = _list_subcommands(arguments)
    if program in _INTERPRETERS or (program in _TASK_RUNNERS and arguments and subcommands in ([], ["run"])):
        return []
    command = " ".join([program, *subcommands])
    forms = [command, *(f"{prefix} {form}" for prefix, form in _list_runner_forms(program, command))]
    if runner and program not in _PYTHON_TOOLS | _NODE_TOOLS | _RUBY_TOOLS:
        if " -" in runner[0].replace(" -m", ""):
            # `program` may be the value of the runner's option.
            return []
        forms.insert(0, runner[0] + command)
    if program in _TASK_RUNNERS and subcommands[:1] == ["run"]:
        forms.append(" ".join([program, *subcommands[1:]]))
    elif program in ("make", "just") and len(subcommands) > 1:
        # The targets can be run one at a time.
        return []
    return list(dict.fromkeys(forms))


def _list_subcommands(arguments: Sequence[str]) -> list[str]:
    end = next((index for index, word in enumerate(arguments) if not _SUBCOMMAND_WORD.fullmatch(word)), None)
    return list(arguments[:end])


def _list_runner_forms(program: str, command: str) -> list[tuple[str, str]]:
    for tools, runners in (
        (_PYTHON_TOOLS, _PYTHON_RUNNERS),
        (_NODE_TOOLS, _NODE_RUNNERS),
        (_RUBY_TOOLS, ("bundle exec",)),
    ):
        if program in tools:
            return [(runner, command) for runner in runners]
    if "/" not in program and "." not in program:
        return []
    script = command.removeprefix("./")
    interpreters = _SCRIPT_RUNNERS.get(program.rpartition(".")[2], ("bash", "sh"))
    return [(runner, prefix + script) for runner in interpreters for prefix in ("", "./")]


def list_documented_forms(pattern: str) -> list[str]:
    """Return the patterns that count as the documented command `pattern`. Its runner, such as `uv run`, is required."""
    forms = list_required_forms(pattern)
    if forms and (runner := _RUNNER.match(pattern)) and not forms[0].startswith(runner[0]):
        return [runner[0] + forms[0]]
    return forms[:1] if _RUNNER.match(pattern) else forms


def parse_code_expression(code: str, *, allow_identifier: bool) -> str | None:
    """Return an expression for a source line that uses `code`, or None if `code` is not distinctive.

    With `allow_identifier`, a compound name such as `snake_case` counts, although it may name a setting or a tool.
    """
    if _FILE_NAME.search(code) and not code.startswith("."):
        return None
    if directive := re.fullmatch(r"(#|//) ?([\w@-]+(?:: ?[\w -]+)?)", code):
        return rf"^[^'\"`]*{directive[1]} ?{re.escape(directive[2])}\b"
    if re.fullmatch(r"@[a-z_]\w*(?:\.\w+)+|@[A-Z]\w+|except [\w.]+:", code):
        return rf"^\s*{re.escape(code)}(?![\w.])"
    if call := re.fullmatch(r"(\.?\w+(?:(?:\.|::)\w+)*!?)\((?:\.\.\.)?\)|(\w+!)", code):
        name, suffix = call[1] or call[2], r"\("
    elif re.fullmatch(
        r"\w{2,}(?:::\w+)+|(?:os|sys|time|datetime|console|process|asyncio|React|fmt)(?:\.\w+)+", code
    ) or (allow_identifier and re.fullmatch(r"[a-z]+(?:_[a-z]+)+|[A-Za-z][a-z]+(?:[A-Z][a-z]+)+", code)):
        name, suffix = code, r"\b"
    else:
        return None
    boundary = "" if name.startswith(".") else r"\b" if "." in name or suffix == r"\b" else r"(?<![\w.])"
    return f"{_OUTSIDE_COMMENT}{boundary}{re.escape(name)}{suffix}"


def parse_path_glob(code: str, *, is_directory: bool) -> str | None:
    """Return the glob for the path in `code`, or None if `code` may be an identifier or a placeholder."""
    match = _PATH.fullmatch(code)
    if not match or _PLACEHOLDER.search(code.lower()) or ".." in code or code.startswith("@"):
        return None
    path = match[1]
    if match[2] or (is_directory and "*" not in path):
        return f"{path}/**"
    if "/" in path:
        return path
    if not _FILE_NAME.search(path):
        return None
    return f"**/{path}" if "*" in path or "lock" in path else path
