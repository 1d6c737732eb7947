"""The messages that the ledger's script writes, beside those of Celery's own producer."""

import base64
import json

from shardmill.worker.app import make_app
from shardmill.worker.queue.ledger.server import Server


def meaning(message):
    """A message with its body decoded, less its empty fields and those that only name a sender or a copy."""
    headers, properties, body = dict(message["headers"]), dict(message["properties"]), message["body"]
    if properties.pop("body_encoding", None) == "base64":
        body = base64.b64decode(body)
    assert properties.pop("delivery_tag")
    headers.pop("origin", None)
    properties.pop("reply_to", None)
    arguments, keywords, followers = json.loads(body)
    return message | {
        "body": (arguments, keywords, filled(followers)),
        "headers": filled(headers),
        "properties": filled(properties),
    }


def filled(fields):
    return {name: value for name, value in fields.items() if value not in (None, 0, {}, [None, None])}


def test_the_scripts_message_is_the_one_that_celery_would_send(fleet, inputs, out):
    job = fleet.submit(inputs, out)
    ours = json.loads(fleet.redis.client.rpop("shardmill:queue.default"))
    with make_app(Server(fleet.url), print) as app:
        task = app.tasks["shardmill.advance"]
        task.apply_async([job.id, "advance"], queue="queue.default", task_id=ours["headers"]["id"])
    theirs = json.loads(fleet.redis.client.rpop("shardmill:queue.default"))
    assert meaning(ours) == meaning(theirs)
