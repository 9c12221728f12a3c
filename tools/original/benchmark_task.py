"""The benchmark's pairs as a task, since the original takes its vocabulary from one."""

import functools
import os

import seqio
import t5.data

VOCABULARY = seqio.SentencePieceVocabulary(os.environ["BENCHMARK_VOCABULARY"], 100)

seqio.TaskRegistry.add(
    "benchmark",
    source=seqio.TextLineDataSource({"train": os.environ["BENCHMARK_PAIRS"]}, skip_header_lines=1),
    preprocessors=[
        functools.partial(t5.data.preprocessors.parse_tsv, field_names=["inputs", "targets"]),
        seqio.preprocessors.tokenize,
        seqio.preprocessors.append_eos_after_trim,
    ],
    output_features={name: seqio.Feature(VOCABULARY) for name in ("inputs", "targets")},
)
