"""The public options, and the typed specs into which they are split."""
