"""A file that grows through a run. In a bucket it grows by objects that are each written once."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from meshrun.cluster import hosts
from meshrun.io import storage

UPLOAD_SECONDS = 60.0


class LogFile:
    def __init__(self, path: str, name_part: Callable[[], str], header: bytes = b"") -> None:
        # In a bucket, `name_part` gives the next object's path, and each starts with `header`.
        self._path, self._name_part, self._header = path, name_part, header
        self._waiting: list[bytes] = []
        self._uploaded_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "meshrun-log")
        self._upload: Future[None] | None = None

    def append(self, content: bytes) -> None:
        if not hosts.is_first():
            return
        if storage.is_local(self._path):
            storage.append(self._path, content)
            return
        self._waiting.append(content)
        is_due = time.monotonic() - self._uploaded_at >= UPLOAD_SECONDS
        if is_due and not (self._upload and self._upload.running()):
            self.start_upload()

    def start_upload(self) -> None:
        """Uploads in a thread, so that a slow bucket does not hold up a step."""
        self.finish_upload()
        waiting, self._waiting = self._waiting, []
        self._uploaded_at = time.monotonic()
        if waiting:
            content = b"".join([self._header, *waiting])
            self._upload = self._thread.submit(storage.write, self._name_part(), content)

    def finish_upload(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            upload.result()

    def flush(self) -> None:
        self.start_upload()
        self.finish_upload()
