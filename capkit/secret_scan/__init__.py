"""Locating secrets in text. Every detector runs in time linear in the length of the text."""

from capkit.secret_scan.bindings import find_bound_values, find_nearby_values
from capkit.secret_scan.patterns import find_positional_values, find_vendor_tokens
from capkit.secret_scan.values import Span, find_random_tokens


def find_secrets(text: str) -> list[Span]:
    """Return the spans of `text` that their format or context identifies as secrets. Spans may overlap."""
    # One character for each character of `text`, so that indexes are valid in both.
    lowercase = text.encode("ascii", errors="replace").decode().lower()
    detectors = (find_vendor_tokens, find_positional_values, find_bound_values, find_nearby_values)
    return [span for detect in detectors for span in detect(text, lowercase)]


__all__ = ["Span", "find_random_tokens", "find_secrets"]
