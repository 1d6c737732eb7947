"""Combine frames: `concat`, `zip`, and what those share with a join."""
