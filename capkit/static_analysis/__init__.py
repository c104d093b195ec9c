"""Find dead references, duplicates and contradictions in the text of rules, without a model."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class RuleText:
    id: str
    file: str
    line: int
    text: str
    # The headings and lead-ins above `text`, outermost first.
    headings: tuple[str, ...] = ()
    # The globs that the rule is limited to. Empty if it applies to every path.
    globs: tuple[str, ...] = ()
    # The directories, besides the repository root, that a relative path in `text` may start from.
    directories: tuple[str, ...] = ()
    bundled_files: Container[str] = ()
    # The agents that load the rule. None means every agent.
    agents: frozenset[str] | None = None
    is_on_demand: bool = False

    def get_line(self, offset: int) -> int:
        """Return the line of `file` that contains the character at `offset` of `text`."""
        return self.line + self.text.count("\n", 0, offset)
