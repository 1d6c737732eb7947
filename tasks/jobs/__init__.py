"""The records of a job: its spec, its units of work, and the stored state of each run."""
