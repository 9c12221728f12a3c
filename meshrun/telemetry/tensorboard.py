"""TensorBoard event files, in tensorboardX's encoding."""

import importlib
import io
import threading
import time
from collections.abc import Mapping
from typing import Any

from meshrun.cluster import hosts
from meshrun.io import storage
from meshrun.telemetry.log_file import LogFile

_IN_MEMORY = "meshrun"


def import_in_background() -> None:
    """tensorboardX takes most of a second to import, which can pass while XLA compiles."""
    threading.Thread(target=importlib.import_module, args=["tensorboardX"]).start()


class _InMemory:
    """tensorboardX's own clients for buckets would bypass `storage`, so it writes to a buffer."""

    def __init__(self) -> None:
        self.buffer = io.BytesIO()

    def open(self, _path: str) -> io.BytesIO:
        return self.buffer


class EventFile:
    def __init__(self, folder: str) -> None:
        self._folder = folder.rstrip("/")
        path = self._new_path()
        header = _encoded(file_version="brain.Event:2") if hosts.is_first() else b""
        if storage.is_local(path):
            storage.write(path, header)
        self.log = LogFile(path, self._new_path, header)

    def _new_path(self) -> str:
        return f"{self._folder}/events.out.tfevents.{time.time():.6f}.meshrun"

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._write(step=step, summary={"value": entries})

    def summary(self, step: int, serialized: bytes) -> None:
        """A ready-made `tf.Summary`."""
        from tensorboardX.proto.summary_pb2 import Summary

        self._write(step=step, summary=Summary.FromString(serialized))

    def restart(self, step: int) -> None:
        """Makes TensorBoard drop what earlier files say of this step and later ones."""
        self._write(step=step, session_log={"status": "START"})

    def _write(self, **fields: Any) -> None:
        if hosts.is_first():
            self.log.append(_encoded(**fields))


def _encoded(**fields: Any) -> bytes:
    from tensorboardX import record_writer  # Slow to import, and most commands log nothing.
    from tensorboardX.proto.event_pb2 import Event

    record_writer.register_writer_factory(_IN_MEMORY, memory := _InMemory())
    event = Event(wall_time=time.time(), **fields)
    record_writer.RecordWriter(f"{_IN_MEMORY}:").write(event.SerializeToString())
    return memory.buffer.getvalue()
