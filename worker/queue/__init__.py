"""Run jobs on Celery workers that share a Redis."""
