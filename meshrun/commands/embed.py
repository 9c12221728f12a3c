"""`meshrun embed`."""

from meshrun.commands import requests
from meshrun.commands.with_model import input_files, trained_model
from meshrun.data.writers import vector_output
from meshrun.inference import pooling


def run(flags: requests.Flags) -> None:
    files = input_files(flags, "embed")
    vector_output.check_name(flags.output_file, flags.pooling != pooling.NONE)
    with trained_model(flags, "embed", files, reads_pairs=False) as trained:
        from meshrun.inference.embed import embed_file

        embed_file(trained, files, flags.output_file, flags.pooling, flags.normalize, flags.prompt)
