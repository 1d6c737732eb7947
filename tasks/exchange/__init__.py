"""The all-to-all stages behind a shuffle, sort, unique or sample. Rows pass through storage."""
