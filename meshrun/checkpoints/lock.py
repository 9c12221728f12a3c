"""Keeps a second trainer out of a model directory. A dead trainer's lock does not last."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from meshrun.checkpoints import lease, step_logs
from meshrun.checkpoints.directory import COMMANDS_FOLDER, JOB_FOLDER, ModelDirectory
from meshrun.cluster import hosts
from meshrun.errors import UsageError
from meshrun.io import console, storage

LOCK_FILE = ".lock"
# Other files are replaced whole, which leaves a link's target alone.
_WRITTEN_THROUGH = (
    *(COMMANDS_FOLDER, JOB_FOLDER, LOCK_FILE, ".leases", "damaged", "plugins"),
    *(name + step_logs.PARTS for name in (step_logs.TRAINING, step_logs.VALIDATION)),
)
Check = Callable[[bool], None]  # See `DirectoryLock.check`.


class DirectoryLock:
    """A lock that is held until `cleanup` unwinds.

    A new local folder is locked only by `take`, so that a refused run creates no folder.
    """

    def __init__(self, directory: ModelDirectory, cleanup: contextlib.ExitStack) -> None:
        self._directory = directory
        self._cleanup = cleanup
        self._is_held = not hosts.is_first()
        self._check: Check = lambda _: None
        path = directory.path
        _refuse_links(directory)
        if not storage.is_local(path):
            storage.check_writable(path)
        if not storage.is_local(path) or os.access(storage.absolute(path), os.W_OK):
            self._acquire()
        self._steps = directory.steps()

    def take(self) -> None:
        if not self._is_held:
            self._acquire()
            if self._directory.steps() != self._steps:
                raise UsageError("Another run wrote to the model directory just now. Run again.")
        self.check()

    def check(self, refresh: bool = True) -> None:
        """Raises if another run has taken over. `refresh=False` uses cached state, without I/O."""
        self._check(refresh)

    def _acquire(self) -> None:
        if not self._is_held:
            self._check = self._cleanup.enter_context(exclusive(self._directory.path))
        self._is_held = True


def _refuse_links(directory: ModelDirectory) -> None:
    """Refuses links that training would write through. A download's may point anywhere."""
    paths = [storage.absolute(directory.file(name)) for name in _WRITTEN_THROUGH]
    if links := list(filter(os.path.islink, paths)):
        raise UsageError(
            f"Training would write through a symbolic link: {console.listed(links)}. Remove it, "
            "or train in a new --model_dir."
        )


@contextlib.contextmanager
def exclusive(folder: str) -> Iterator[Check]:
    folder = storage.absolute(folder)
    with contextlib.ExitStack() as stack:
        check = _take_file_lock(folder, stack) if storage.is_local(folder) else None
        yield check or stack.enter_context(lease.held(folder)).check


def _take_file_lock(folder: str, stack: contextlib.ExitStack) -> Check | None:
    """Takes a lock that ends with the process. Returns None if the file system has no locks."""
    path = Path(folder, LOCK_FILE)
    with storage.writing(folder):
        storage.make_folder(folder)
        path.touch()  # From here on, an error means that there are no locks.
    # filelock's fallback would outlive a killed owner, which a lease does not.
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False, preserve_lock_file=True)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        raise lease.refusal(folder, path.read_text()[:200]) from None
    except (OSError, NotImplementedError):
        return None
    with contextlib.suppress(OSError):  # Only a courtesy to whoever is refused.
        path.write_text(lease.this_process())
    locked = path.stat()

    def check(refresh: bool) -> None:
        """Raises if someone deleted the lock file, and another run has locked a new one."""
        with contextlib.suppress(OSError):
            if refresh and not os.path.samestat(locked, path.stat()):
                raise lease.TakenOverError.by(folder, path.read_text()[:200])

    return check
