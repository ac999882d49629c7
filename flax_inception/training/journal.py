"""A run's metrics, as JSON lines and as TensorBoard events."""

import json
import struct
import time
from contextlib import suppress

from etils import epath
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from ..weights.run import is_local, writing_to
from .folder import EVENTS, METRICS, write_whole

Record = dict[str, float]
# An upload sends the whole log. Waiting for it to grow by a share keeps their sum linear.
SECONDS_BETWEEN_UPLOADS, GROWTH_BETWEEN_UPLOADS = 30, 1.1


class Journal:
    """Starts from the checkpoint at `step`, and forgets later records: those steps run again."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        self.folder = folder
        self.records = [record for record in read_metrics(folder) if record["step"] <= step]
        self._events = folder / EVENTS / f"events.out.tfevents.{time.time_ns()}"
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
            older = list((folder / EVENTS).glob("events.out.tfevents.*"))
            self.sync()
            for file in older:
                file.unlink()
        if is_local(folder):
            self._logs.clear()  # files can grow, so only a bucket needs the copies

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

    def sync(self) -> None:
        """Bring a bucket up to date. Its objects cannot grow, so they are written anew."""
        with writing_to(self.folder):
            for path, content in self._logs.items():
                write_whole(path, bytes(content))
        self._next_time = time.monotonic() + SECONDS_BETWEEN_UPLOADS
        self._next_length = GROWTH_BETWEEN_UPLOADS * len(self.records)


def read_metrics(folder: epath.Path) -> list[Record]:
    records = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else ():
        with suppress(ValueError):  # a kill or a full disk can cut the last line short
            records.append(json.loads(line))
    return records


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
