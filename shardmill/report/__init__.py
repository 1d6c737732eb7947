"""Plans, progress and outcomes as text."""
