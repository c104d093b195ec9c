"""Execute motifs."""
