"""What the work is, as plain functions that know no queue."""
