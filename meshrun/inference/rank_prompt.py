"""What a reranker is asked, and the two words that it answers with. Importing it needs no jax."""

from collections.abc import Sequence

from meshrun.data.readers.columns.templates import Template
from meshrun.errors import UsageError
from meshrun.io import console

ANSWERS = ("true", "false")  # For a relevant passage, and for any other.
_QUERIES = ("query", "question", "query_text", "q")
_PASSAGES = ("passage", "document", "doc", "passage_text", "text", "context", "contents", "content")


def template_for(query: str = "query", passage: str = "passage") -> str:
    """Returns monoT5's template, for columns with these names."""
    return f"Query: {{{query}}} Document: {{{passage}}} Relevant:"


def template_for_columns(names: Sequence[str], source: str) -> str:
    query, passage = _named(_QUERIES, names), _named(_PASSAGES, names)
    if not (query and passage):
        raise UsageError(
            f"{source} needs a column named query and one named passage, and it has "
            f"{console.listed(map(repr, names), 12) or 'no rows'}. Name them in a header, or give "
            f"--input_template '{template_for('1', '2')}' with their names or numbers."
        )
    return template_for(query, passage)


def query_field(template: Template) -> str:
    """Returns the field that holds the query: by its name, or else the first."""
    if len(template.fields) < 2:
        raise UsageError(
            "Ranking needs a template with a query and a passage, and this model's has one field. "
            f"Give input_template '{template_for()}'."
        )
    return _named(_QUERIES, template.fields) or template.fields[0]


def rows(template: Template | None, query: str, passages: Sequence[str]) -> list[dict[str, str]]:
    """Returns the template's fields for each passage."""
    assert template is not None
    of_query = query_field(template)
    of_passage, *others = (name for name in template.fields if name != of_query)
    if others:
        raise UsageError(
            f"The model's template has the fields {console.listed(template.fields)}, and rank has "
            "only a query and a passage. Give another input_template, or use `meshrun rank`."
        )
    return [{of_query: query, of_passage: passage} for passage in passages]


def check_answers(answers: Sequence[str]) -> None:
    if len(answers) != 2 or not all(map(str.strip, answers)):
        raise UsageError(
            "answers must be two words: for a relevant passage, and for any other, such as yes,no."
        )


def _named(wanted: Sequence[str], names: Sequence[str]) -> str | None:
    by_spelling = {name.strip().lower(): name for name in names}
    return next((by_spelling[name] for name in wanted if name in by_spelling), None)
