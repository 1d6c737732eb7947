"""The earlier place of these names."""

from shardmill.tasks.query.steps.replay import Program as Program
from shardmill.tasks.query.steps.replay import Replay as Replay
