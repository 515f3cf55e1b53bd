"""From `conf/` to the cache key of each stage. Never imports torch."""
