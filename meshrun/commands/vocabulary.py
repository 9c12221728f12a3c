"""`meshrun vocabulary`. It needs neither TensorFlow nor gin."""

import shlex
from collections.abc import Iterator

from meshrun.commands import requests
from meshrun.data.readers import ReadOptions, text_lines
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.tokenizers import learning
from meshrun.data.tokenizers.vocabulary import SentencePieces
from meshrun.data.writers import line_output, overwriting
from meshrun.errors import UsageError
from meshrun.io import console

_MEASURED = 10_000  # Stretches, for the figures at the end.


def run(flags: requests.Flags) -> None:
    settings, output = requests.settings_of(flags), flags.output_file
    if output == line_output.STANDARD_OUTPUT:
        raise UsageError("A vocabulary is not text. Name a file, such as spiece.model.")
    paths = text_lines.expand(flags.files)
    line_output.check_destination(output, paths)
    reader = ExampleReader(ReadOptions.of(settings))

    def texts() -> Iterator[str]:
        for path in paths:
            yield from (text for (text,) in reader.texts(path))

    stretches = learning.sample(texts(), flags.sample, settings.run.seed)
    for note in reader.notes:
        note.show()
    if not stretches:
        raise UsageError(f"There is no text in {console.listed(flags.files)}. Check the files.")
    console.say(f"Learning {flags.size:,} pieces from {sum(map(len, stretches)):,} characters.")
    model_file = learning.learn(stretches, flags.size, bool(flags.byte_fallback))
    with overwriting.output_file(output) as file:
        file.write(model_file)
    measured = stretches[:_MEASURED]
    tokens = sum(map(len, SentencePieces(model_file, 0).encode(measured)))
    console.say(
        f"Wrote {output}, with {sum(map(len, measured)) / max(1, tokens):.1f} characters in a "
        f"token. Train with --vocabulary {shlex.quote(output)}."
    )
