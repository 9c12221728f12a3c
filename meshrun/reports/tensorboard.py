"""TensorBoard event files, written without the tensorboard package."""

import time
from collections.abc import Mapping
from typing import Any

from meshrun import hosts, storage
from meshrun.compat import tf, tf1


class EventFile:
    def __init__(self, folder: str) -> None:
        if not hosts.is_first():
            folder = f"ram://discarded-{time.time_ns()}"
        self._path = f"{folder}/events.out.tfevents.{time.time():.6f}.meshrun"
        with storage.writing(folder):
            storage.gfile.makedirs(folder)
            self._writer = tf.io.TFRecordWriter(self._path)
        self._write(file_version="brain.Event:2")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [tf1.Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.summary(step, tf1.Summary(value=entries))

    def summary(self, step: int, summary: Any) -> None:
        self._write(step=step, summary=summary)

    def restart(self, step: int) -> None:
        """Makes TensorBoard drop what earlier files say of this step and later ones."""
        self._write(step=step, session_log=tf1.SessionLog(status=tf1.SessionLog.START))

    def close(self) -> None:
        with storage.writing(self._path):
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        with storage.writing(self._path):
            self._writer.write(tf1.Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
