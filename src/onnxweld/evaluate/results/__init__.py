"""Task-level comparison of two models: changed labels, spans, rankings and generated text."""
