"""A run's metrics, as JSON lines and as TensorBoard events."""

import json
import re
import struct
import time
from contextlib import suppress

from etils import epath
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from ..weights.checkpoints import DAMAGED
from ..weights.storage import (
    is_local,
    names,
    read_whole,
    remove_file,
    unused,
    write_whole,
    writing_to,
)
from .folder import EVENTS, METRICS

Record = dict[str, float]
OUR_EVENTS = re.compile(r"events\.out\.tfevents\.\d{19}")  # other writers add their host's name
# An upload sends the whole log. Waiting for it to grow by a share keeps their sum linear.
SECONDS_BETWEEN_UPLOADS, GROWTH_BETWEEN_UPLOADS = 30, 1.1


class MetricWriter:
    """Starts from the checkpoint at `step`, and forgets later records: those steps run again."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        self.folder = folder
        with writing_to(folder):
            records, unparsed = _read_metrics(folder)
            if unparsed:
                write_whole(unused(folder / DAMAGED / METRICS), unparsed)
        self.records = [record for record in records if record["step"] <= step] if step else []
        self._rewrite()

    def add(self, record: Record) -> None:
        self.records.append(record)
        additions = {self.folder / METRICS: _line(record), self._events: _frame(_event(record))}
        for path, content in additions.items():
            if self._logs:
                self._logs[path] += content
            else:
                with writing_to(self.folder), path.open("ab") as file:
                    file.write(content)
        if time.monotonic() > self._next_time and len(self.records) > self._next_length:
            self.sync()

    def amend(self, record: Record) -> None:
        """Add `record`, in place of the last one if that has the same step."""
        if self.records and self.records[-1]["step"] == record["step"]:
            self.records[-1] = record
            self._rewrite()
        else:
            self.add(record)

    def sync(self) -> None:
        """Bring a bucket up to date. Its objects cannot grow, so they are written anew."""
        with writing_to(self.folder):
            for path, content in self._logs.items():
                write_whole(path, bytes(content))
        self._next_time = time.monotonic() + SECONDS_BETWEEN_UPLOADS
        self._next_length = GROWTH_BETWEEN_UPLOADS * len(self.records)

    def _rewrite(self) -> None:
        """Start both logs anew, with `records` and nothing later."""
        folder, step = self.folder, self.records[-1]["step"] if self.records else -1
        self._events = folder / EVENTS / f"events.out.tfevents.{time.time_ns():019}"
        # The start event tells a TensorBoard that is already watching to forget them too.
        start = Event(wall_time=time.time(), step=step + 1, session_log={"status": "START"})
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._logs = {
            folder / METRICS: bytearray().join(map(_line, self.records)),
            self._events: bytearray().join(
                map(_frame, [version, *map(_event, self.records), start])
            ),
        }
        with writing_to(folder):
            older = names(folder / EVENTS) - {self._events.name}
            self.sync()
            for name in filter(OUR_EVENTS.fullmatch, older):
                remove_file(folder / EVENTS / name)
        if is_local(folder):
            self._logs.clear()  # files can grow, so only a bucket needs the copies


def read_metrics(folder: epath.Path) -> list[Record]:
    return _read_metrics(folder)[0]


def _read_metrics(folder: epath.Path) -> tuple[list[Record], bytes]:
    """The records, and the lines that are not records."""
    content = read_whole(folder / METRICS) or b""
    records, unparsed = [], []
    for line in content.splitlines(keepends=True):
        if record := _parse(line):
            records.append(record)
        elif line.endswith(b"\n") or not b'{"step": '.startswith(line[:9]):
            unparsed.append(line)  # it is not just our last line, cut short by a kill
    return records, b"".join(unparsed)


def _parse(line: bytes) -> Record | None:
    with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):
        record = json.loads(line)
        _event(record)  # which needs a step, a time, and nothing but numbers
        if None not in record.values():
            return record
    return None


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _event(record: Record) -> Event:
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in record.items()
        if name not in ("step", "time")
    ]
    return Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))


def _frame(event: Event) -> bytes:
    """TFRecord's framing: the length and then the data, each followed by its checksum."""
    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
