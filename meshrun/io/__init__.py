"""Files, buckets, the cache and the console."""
