"""`meshrun demo`."""

import dataclasses
import shlex

from meshrun import demo
from meshrun.commands import requests
from meshrun.config.gin_files import MESHRUN_GIN
from meshrun.io import console
from meshrun.launch import route


def run(flags: requests.Flags) -> None:
    folder = flags.model_dir or "demo_model"
    files = [str(MESHRUN_GIN / "demo.gin"), *flags.gin_file]
    request = dataclasses.replace(requests.plain(flags), model_dir=folder, gin_file=files)
    route.train(request)

    console.say("\nNow predicting, on dates that it has not seen.")
    request = dataclasses.replace(
        request, mode="predict", gin_file=[], gin_param=[], use_saved_config=True
    )
    with route.trained_model(request) as trained:
        inputs, targets = zip(*demo.held_out_pairs()[:8], strict=True)
        for _ in trained.each_checkpoint():
            predictions = trained.model.predict(inputs)
            console.say("")
            console.table(
                zip(inputs, predictions, targets, strict=True), ["input", "prediction", "answer"]
            )
    console.say(f"\nTo see the run as a web page: meshrun report {shlex.quote(folder)}")
