"""Importing this keeps Celery from loading its Redis transport, as a damaged install would."""

import sys

sys.modules["kombu.transport.redis"] = None
