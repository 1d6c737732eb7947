"""The two runners of jobs: a local process pool, or Celery workers on Redis."""
