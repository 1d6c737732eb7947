"""Run the steps that need only one batch at a time: assignments, filters and batch functions."""
