"""`meshrun predict`."""

from meshrun.commands import requests
from meshrun.commands.with_model import input_files, trained_model
from meshrun.inference import choices
from meshrun.settings import Section
from meshrun.settings.sections import names_in

_DECODING_FLAGS = (*names_in(Section.DECODING), "n_best", "num_samples", "mbr")


def run(flags: requests.Flags) -> None:
    files = input_files(flags, "predict from")
    if flags.choices is not None:
        decoding = [name for name in requests.given(flags) if name in _DECODING_FLAGS]
        flags.choices = choices.validate(flags.choices, decoding)
    with trained_model(flags, "predict", files, reads_pairs=False) as trained:
        from meshrun.inference.predict import predict_file

        predict_file(trained, files, flags.output_file, flags.choices)
