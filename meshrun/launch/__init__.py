"""Joins the two halves: gets a job, from a folder, the cache or preparing, and runs it."""
