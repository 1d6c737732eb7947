"""Where a job's rows go: shards are written in parallel, and one step commits them."""
