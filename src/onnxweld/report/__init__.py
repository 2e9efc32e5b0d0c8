"""The report of an optimization: its records, text summary and HTML page."""
