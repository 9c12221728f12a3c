"""`meshrun doctor`."""

from meshrun.commands import requests
from meshrun.commands.doctor.doctor import examine


def run(flags: requests.Flags) -> None:
    examine(requests.settings_of(flags), bool(flags.run))
