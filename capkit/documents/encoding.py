"""Decode a user's text file, and locate its front matter."""

import re
from typing import NamedTuple

from capkit.errors import InputError

BOM = "\ufeff"


def decode_text(data: bytes, path: str) -> str:
    """Decode the file `path` and normalize its newlines. Raise `InputError` if `data` is not UTF-8."""
    try:
        return normalize_newlines(data.decode())
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError("not-utf-8", "the file is not UTF-8 text", "save it as UTF-8", path=path, line=line) from error


def decode_lenient(data: bytes | bytearray) -> str:
    """Decode `data` and normalize its newlines. Invalid bytes become U+FFFD."""
    return normalize_newlines(data.decode(errors="replace"))


def decode_lossless(data: bytes) -> str:
    """Decode `data` so that `encode_lossless` restores it exactly, even if it is not UTF-8."""
    return data.decode(errors="surrogateescape")


def encode_lossless(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def normalize_newlines(text: str) -> str:
    """Convert CRLF in `text` to LF, and remove a leading byte-order mark."""
    return text.removeprefix(BOM).replace("\r\n", "\n")


_FRONT_MATTER = re.compile(r"\A(\s*---[ \t]*\n)(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_KEY = re.compile(r"[\w-]+:")


class FrontMatter(NamedTuple):
    # The prefix of the text, up to and including the closing `---` line.
    source: str
    # The lines between the two `---` lines.
    yaml: str
    # The one-based line on which `yaml` starts.
    yaml_line: int

    @property
    def is_unambiguous(self) -> bool:
        """Whether it starts on line 1 with a key. Otherwise its `---` lines may be Markdown thematic breaks."""
        return self.source.startswith("---") and bool(_KEY.match(self.yaml))


def find_front_matter(text: str) -> FrontMatter | None:
    """Return the front matter of `text`, which has LF line endings, or None if it is missing or never closed."""
    match = _FRONT_MATTER.match(text)
    return FrontMatter(match[0], match[2], match[1].count("\n") + 1) if match else None
