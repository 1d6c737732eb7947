"""The earlier place of these names."""

import importlib
import sys

from shardmill.tasks.query.wrapping import raising_faults_of as raising_faults_of

sys.modules[__name__] = importlib.import_module("shardmill.tasks.query.steps.reader")
