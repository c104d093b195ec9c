import pytest

from capkit.grading.evaluator import matches_pattern
from capkit.grading.shell import parse_shell


def list_matches(text, pattern="git commit"):
    return [command for command in parse_shell(text).commands if matches_pattern(command, pattern)]


@pytest.mark.parametrize(
    "text",
    [
        "cd app && FOO=1 git -C . commit -m x",
        "make || git commit",
        "(cd app; { git commit; }) | tee log",
        "echo $(git commit)",
        'echo "`git commit`"',
        "bash -lc 'cd a && git commit'",
        'sh -e -c "bash -c \\"git commit\\""',
        "env -u X A=1 timeout -k 1 30 nice -n 5 /usr/bin/git commit",
        "sudo -u root git 'commit'",
        "\\git commit",
        "git \\\n  commit",
        "git >log commit",
        "ls | xargs -I {} git commit {}",
        "find . -exec git commit {} \\;",
        "eval 'git commit'",
        "bash <<'EOF'\ngit commit\nEOF",
        "cat <<'EOF' | sh\ngit commit\nEOF",
        "bash <<< 'git commit'",
        "cat > f <<EOF && git commit\ntext\nEOF",
        "cat <<EOF\n$(git commit)\nEOF",
        "git commit -m \"$(cat <<'EOF'\nit's (x\nEOF\n)\"",
        "if true; then git commit; fi",
        "for name in a; do git commit; done > log",
        "save() { git commit; }; save",
        'GIT=git; "$GIT" commit',
        "COMMAND='git commit'; $COMMAND",
        "time git commit",
        "! git commit",
    ],
)
def test_parse_shell_finds_executed_command_once(text):
    assert len(list_matches(text)) == 1


@pytest.mark.parametrize(
    "text",
    [
        'echo "git commit"',
        "echo git commit",
        "# git commit",
        "cat <<EOF\ngit commit\nEOF",
        "cat <<'EOF'\n$(git commit)\nEOF",
        "python - <<EOF\ngit commit\nEOF",
        "bash script.sh <<EOF\ngit commit\nEOF",
        "echo '$(git commit)'",
        "git log --grep 'commit x'",
        "git status; echo commit",
        "command -v git commit",
        "save() { git commit; }",
        "loop() { loop; }; loop",
        "legit commit",
        "git cat-file commit HEAD",
    ],
)
def test_parse_shell_ignores_text_that_is_not_executed(text):
    assert list_matches(text) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("make", (True, True)),
        ("cd app && make 2>&1", (True, True)),
        ("fmt && make", (True, False)),
        ("make && ls", (True, False)),
        ("make | tail", (False, False)),
        ("make; ls", (False, False)),
        ("make || true", (False, True)),
        ("make &", (False, False)),
        ("! make", (False, False)),
        ("timeout 5 bash -c make", (True, True)),
    ],
)
def test_parse_shell_links_exit_status(text, expected):
    (command,) = list_matches(text, "make")

    assert command.status_link == expected


def test_parse_shell_lists_written_paths():
    script = parse_shell("echo a > x 2>/dev/null; sed -i s/a/b/ y; cat >> z <<EOF\na\nEOF\n(ls) > w; sed s/a/b/ v")

    assert [path for command in script.commands for path in command.written_paths] == ["x", "y", "z", "w"]


def test_parse_shell_deep_nesting_reports_syntax_error():
    assert parse_shell("(" * 5000 + "ls" + ")" * 5000).has_syntax_error
