"""`meshrun plan`."""

import dataclasses
import json

from meshrun.commands import requests
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.launch import route
from meshrun.libraries import quiet


def run(flags: requests.Flags) -> None:
    request = dataclasses.replace(requests.training(flags), runs_later=True, needs_weights=False)
    with console.stdout_reserved(bool(flags.json)), route.launch(request) as site:
        job = route.get_job(site)
        with quiet.importing():
            from meshrun.commands.plan import plan_report, planning
        planned = planning.plan(site, job, bool(flags.estimate), bool(flags.save_program))
        facts = planning.facts(planned)
        plan_report.show(planned.job, facts)
        if flags.save_program:
            planning.save_program(planned, flags.save_program)
    if flags.json:
        print(json.dumps(facts, indent=2))
    if not facts["fits"]:
        raise UsageError(f"The job does not fit on {facts['target']}. {facts['advice']}")
