"""Pages, summaries and comparisons for people."""
