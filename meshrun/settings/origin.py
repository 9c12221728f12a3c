"""Where a setting came from, which decides how much weight it carries."""

import dataclasses
import enum


class Source(enum.IntEnum):
    """Ordered from the least deliberate to the most."""

    DEFAULT = 0  # Mesh-TF's defaults.gin, or a default argument
    SAVED = 1  # an operative config, or a pretrained model's own settings
    MESHRUN = 2  # meshrun's choice
    PACKAGED = 3  # one of t5's gin files
    FILE = 4  # the user's gin file
    COMMAND = 5  # a flag, --gin_param, or a Python argument


@dataclasses.dataclass(frozen=True)
class Origin:
    source: Source
    where: str
    must_be_read: bool = True  # False for arguments that several kinds of run share.
    is_stored: bool = False  # In a saved config or a job, or in a file that one includes.

    @classmethod
    def of_flag(cls, name: str) -> "Origin":
        return cls(Source.COMMAND, f"--{name}")

    @property
    def is_inherited(self) -> bool:
        """True for a value that was chosen for another run or another machine."""
        return self.source <= Source.SAVED

    @property
    def is_users(self) -> bool:
        return self.source >= Source.FILE

    def as_row(self) -> dict[str, str]:
        """Returns the origin as a run's record keeps it."""
        return {"origin": self.where, "source": self.source.name.lower()}

    def __str__(self) -> str:
        return self.where


UNBOUND = Origin(Source.DEFAULT, "the default")
CHOSEN = Origin(Source.MESHRUN, "meshrun")
