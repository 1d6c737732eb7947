"""Read the rows that a shuffle, sort, unique or sample gives, from what `tasks/exchange` has stored."""
