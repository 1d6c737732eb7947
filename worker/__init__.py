"""Who runs the work: a local process pool, or Celery workers on Redis."""
