"""Reranking as monoT5 defines it: by the logits of two answers, as the decoder's first token."""

import array
from collections.abc import Iterator, Sequence

import numpy as np

from meshrun.data.readers import ReadOptions
from meshrun.data.readers.columns.templates import Filled
from meshrun.data.readers.input_files import SeveralInputs
from meshrun.data.readers.record import Record
from meshrun.data.writers import line_output
from meshrun.data.writers.record_output import Format, record_writer
from meshrun.errors import UsageError
from meshrun.inference import choices, rank_prompt, score
from meshrun.inference.progress import Progress
from meshrun.inference.text_model import TextModel
from meshrun.inference.trained_model import TrainedModel
from meshrun.io import console


def relevance(model: TextModel, texts: Sequence[str], answers: Sequence[str]) -> list[float]:
    """Returns for each text the log-probability of the first answer, out of the two."""
    words = model.vocabularies.targets
    firsts = [ids[: len(words.bos_ids) + 1] for ids in words.encode([a.strip() for a in answers])]
    if firsts[0] == firsts[1] or any(words.unk_id in ids for ids in firsts):
        raise UsageError(
            f"The answers {' and '.join(map(console.quoted, answers))} do not begin with two "
            "different tokens of the model's. Give the answers that it was trained with, such as "
            "yes,no."
        )
    both = choices.scores_of_starts(model, texts, firsts)
    return list((-np.logaddexp(0, both[:, 1] - both[:, 0])).tolist())


def ranks(queries: Sequence[int], scores: Sequence[float]) -> np.ndarray:
    """Returns each row's place among those of its query, from 1. Ties keep their order."""
    order = np.lexsort((np.negative(scores), np.asarray(queries)))
    by_query, places = np.asarray(queries)[order], np.empty(len(order), np.int64)
    places[order] = np.arange(len(order)) - np.searchsorted(by_query, by_query) + 1
    return places


def rank_file(
    trained: TrainedModel, patterns: Sequence[str], output_file: str, answers: Sequence[str]
) -> None:
    """Runs `meshrun rank`. It reads the rows twice, so that it holds only two numbers of each."""
    model, options = trained.model, ReadOptions.of(trained.settings)
    files, template = SeveralInputs(patterns, options, False), options.template("input")
    assert template is not None
    slot = template.slots.index(rank_prompt.query_field(template))
    queries, scores = array.array("q"), array.array("d")

    def noting_queries() -> Iterator[Record]:
        for record in files:
            assert isinstance(record.input, Filled)
            queries.append(hash(record.input[slice(*record.input.spans[slot])]))
            yield record

    form = Format.JSON if Format.of(output_file) is Format.LINES else Format.of(output_file)
    for _ in trained.each_checkpoint():
        with record_writer(output_file, form, files.column_names, files.paths) as writer:
            with Progress("passage") as progress:
                for window in score.windows_of(model, noting_queries()):
                    scores.extend(relevance(model, [row.input for row in window], answers))
                    progress.add(len(window))
            line_output.require_some(len(scores), console.listed(patterns))
            if queries:  # Only the first host reads the files.
                with console.muted():  # The first reading has said it all.
                    for row, value, place in zip(
                        files, scores, ranks(queries, scores), strict=True
                    ):
                        writer.write(row, {"score": value, "rank": int(place)})
        line_output.report_written(len(scores), "score", output_file)
