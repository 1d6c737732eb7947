"""What a dataset looks like. All but `examiner` runs in a child process."""
