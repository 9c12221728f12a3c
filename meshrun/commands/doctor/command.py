"""`meshrun doctor`."""

from meshrun.commands import requests
from meshrun.commands.doctor.doctor import examine
from meshrun.libraries import quiet


def run(flags: requests.Flags) -> None:
    settings = requests.settings_of(flags)
    examine(settings, bool(flags.run), lambda: quiet.imported("meshrun.libraries.compat"))
