"""TensorBoard event files, in tensorboardX's encoding."""

import importlib
import io
import threading
import time
import types
from collections.abc import Mapping
from typing import Any

from meshrun.cluster import hosts
from meshrun.io import storage
from meshrun.telemetry.log_file import LogFile

_IN_MEMORY = "meshrun"


def import_in_background() -> None:
    """Imports tensorboardX in a thread. That takes most of a second, which compiling hides."""
    threading.Thread(target=importlib.import_module, args=["tensorboardX"]).start()


class EventFile:
    def __init__(self, folder: str) -> None:
        self._folder = folder.rstrip("/")
        path = self._new_path()
        header = _encode_event(file_version="brain.Event:2") if hosts.is_first() else b""
        if storage.is_local(path):
            storage.write(path, header)
        self.log = LogFile(path, self._new_path, header)

    def _new_path(self) -> str:
        return f"{self._folder}/events.out.tfevents.{time.time():.6f}.meshrun"

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._write(step=step, summary={"value": entries})

    def summary(self, step: int, serialized: bytes) -> None:
        """Writes a serialized `tf.Summary`."""
        from tensorboardX.proto.summary_pb2 import Summary

        self._write(step=step, summary=Summary.FromString(serialized))

    def restart(self, step: int) -> None:
        """Makes TensorBoard drop what earlier files say of this step and later ones."""
        self._write(step=step, session_log={"status": "START"})

    def _write(self, **fields: Any) -> None:
        if hosts.is_first():
            self.log.append(_encode_event(**fields))


def _encode_event(**fields: Any) -> bytes:
    from tensorboardX import record_writer  # Slow to import, and most commands log nothing.
    from tensorboardX.proto.event_pb2 import Event

    # tensorboardX's own clients for buckets would bypass `storage`, so it writes to a buffer.
    buffer = io.BytesIO()
    record_writer.register_writer_factory(_IN_MEMORY, types.SimpleNamespace(open=lambda _: buffer))
    event = Event(wall_time=time.time(), **fields)
    record_writer.RecordWriter(f"{_IN_MEMORY}:").write(event.SerializeToString())
    return buffer.getvalue()
