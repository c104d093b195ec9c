"""Parsers that convert agent transcripts and reports into events, one module per format."""
