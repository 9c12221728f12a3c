"""Times greedy and beam decoding, in meshrun and then in Transformers, on the same weights."""

import itertools
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

import sentencepiece
from measure import measure
from workload import prompts

from prove_gpu.context import Context, Figures
from prove_gpu.folder import COMMON, TOOLS, ProofError, read_json

_LESSONS = 20_000


def time_passes(context: Context) -> Iterator[Figures]:
    """No weights can be downloaded here, so the model first learns to repeat its input."""
    workload, scratch = context.workload, context.scratch
    model = shutil.copytree(context.folder.small_model, scratch / "model")
    texts, lessons, output = scratch / "texts", scratch / "lessons", scratch / "output"
    texts.write_text("\n".join(prompts(workload.sentences)))
    lessons.write_text("\n".join(prompts(_LESSONS, seed=1)))
    teacher = [context.torch_python, TOOLS / "peers" / "copy_model.py", model, lessons]
    subprocess.run([*teacher, str(workload.copy_steps)], env=context.torch_environment, check=True)
    pieces = sentencepiece.SentencePieceProcessor(str(model / "spiece.model"))
    found = {}
    for search, beams in workload.searches.items():
        arguments = [model, texts, workload.passes - 1, beams, output]
        ours = [
            sys.executable,
            COMMON / "decode_passes.py",
            *arguments,
            f"--job={context.job(search)}",
        ]
        figures = found[search] = {"meshrun": _time(ours, None), "sentences": workload.sentences}
        predictions = read_json(output)
        figures["tokens_each"] = statistics.mean(map(len, pieces.encode(predictions)))
        yield {"searches": found}
        theirs = [context.torch_python, TOOLS / "peers" / "decode.py", *arguments]
        figures["transformers"] = _time(theirs, context.torch_environment)
        figures["same_text"] = sum(map(str.__eq__, predictions, pieces.decode(read_json(output))))
        yield {"searches": found}


def _time(command: Sequence[object], environment: Mapping[str, str] | None) -> Figures:
    try:
        run = measure(command, environment)
    except SystemExit as failure:  # Its text is the end of the program's output.
        raise ProofError(str(failure)) from failure
    ends = [*run.times_of("warm"), *run.times_of("pass done")]
    return {
        "seconds_to_end_of_first_pass": ends[0],
        "pass_seconds": [end - start for start, end in itertools.pairwise(ends)],
    }
