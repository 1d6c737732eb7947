"""Frames: steps that are recorded as data, checked with the plan, and replayed on every batch."""
