"""The templates of well-known kinds of rows, whose input lies in several columns."""

from collections.abc import Sequence
from typing import Any

from meshrun.data.readers.columns import column_choice, columns
from meshrun.data.readers.columns.column_names import likely_column
from meshrun.data.readers.columns.columns import Sample
from meshrun.data.readers.columns.templates import Template
from meshrun.data.readers.read_options import ReadOptions

_TEMPLATES = (
    r"{instruction}\n{input?}\n{context?}",  # Alpaca, Dolly
    r"{system_prompt}\n{question}",  # OpenOrca
    "question: {question} context: {context}",  # SQuAD
    "question: {question} passage: {passage}",  # BoolQ
    "question: {question} sentence: {sentence}",  # QNLI
    "premise: {premise} hypothesis: {hypothesis}",  # SNLI, MNLI
    "sentence1: {sentence1} sentence2: {sentence2}",  # MRPC, RTE, STS-B
    "question1: {question1} question2: {question2}",  # QQP
    "{prefix}: {input_text}",  # Simple Transformers
)
# Columns of text that models are not given, each with those that it is published beside.
_SPARE = {
    "text": {"instruction", "input", "output"},  # It repeats them.
    "category": {"instruction", "context", "response"},
    "title": {"question", "context"},
    "plausible_answers": {"question", "context"},  # SQuAD 2.0's wrong ones.
}


def templates_of(names: Sequence[str], sample: Sample, options: ReadOptions) -> dict[str, str]:
    """Returns the templates by side, if a shape and a target account for all the table's text."""
    lower = {name.lower() for name in names}
    spare = {name for name, beside in _SPARE.items() if beside <= lower}
    for text in _TEMPLATES:
        template = Template.parse(text, "input_template")
        fields = {name.removesuffix("?") for name in template.fields}
        rest = [name for name in names if name.lower() not in fields | spare]
        likely = likely_column(rest, "target")
        targets = columns.named_for(names, options, "target") or ([likely] if likely else [])
        fits = lower >= set(template.required_fields) and targets and set(targets) <= set(rest)
        if fits and not column_choice.unused_text(rest, sample, targets):
            has_spans = any(_has_text_field(row.get("answers")) for row in sample)
            is_open = targets == ["answers"] and not options.says_what_is("target")
            return {"input": text} | ({"target": "{answers.text}"} if has_spans and is_open else {})
    return {}


def _has_text_field(answers: Any) -> bool:
    items = answers if isinstance(answers, list) else [answers]
    return any(isinstance(item, dict) and "text" in item for item in items)
