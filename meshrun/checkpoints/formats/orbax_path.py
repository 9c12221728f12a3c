"""The path through which Orbax writes its own small files to gs://."""

from etils.epath import gpath

from meshrun.io import storage


class BucketPath(gpath.PosixGPath):
    """Makes Orbax's requests through `storage`. Orbax keeps this class for the paths it derives."""

    def exists(self) -> bool:
        """Ignores an empty folder, or Orbax would refuse the step of a killed save."""
        return storage.holds_objects(str(self))

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing: a bucket makes an object's folders, and an empty one may be there."""

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        """Writes through `storage`, since Orbax neither paces its writes nor restarts lost ones."""
        storage.put(str(self), data.encode())
        return len(data)
