"""`meshrun train`."""

from meshrun.commands import requests
from meshrun.launch import route


def run(flags: requests.Flags) -> None:
    route.train(requests.training(flags))
