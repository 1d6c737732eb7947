"""A worker's log on standard error. Each line names the job, unit and file that its process is on."""

import datetime
import json
import logging

from shardmill.tasks.jobs.units import Unit

_subject: dict[str, str] = {}


def set_subject(job_id: str | None = None, unit: Unit | None = None) -> None:
    """Name the job and unit in the lines that follow or, with no arguments, name none."""
    _subject.clear()
    if job_id and unit:
        _subject.update(job=job_id, unit=unit.id, **{"file": unit.label} if unit.label else {})


def configure(*, as_json: bool) -> None:
    """Send the log to standard error, as text or as JSON lines."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("shardmill").setLevel(logging.INFO)
    # The supervisor reports an outage in one line, where Celery prints tracebacks for every slot.
    logging.getLogger("celery.worker.consumer").setLevel(logging.CRITICAL)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time, message = moment.isoformat(timespec="milliseconds"), super().format(record)
        subject = _subject | ({"file": record.file} if hasattr(record, "file") else {})
        if self._as_json:
            return json.dumps(
                {"time": time, "level": record.levelname.lower(), "message": message, **subject}
            )
        # Quoted, because a file's name may hold a line break or an escape sequence.
        fields = [
            f"{name}={value!r}" if name == "file" else f"{name}={value}" for name, value in subject.items()
        ]
        return " ".join([time, record.levelname, *fields, message])
