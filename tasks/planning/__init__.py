"""Decide what a job is to do: which inputs to read, in which schema, and in which shards."""
