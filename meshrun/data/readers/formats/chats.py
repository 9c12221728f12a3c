"""Reads each chat as an example: its last reply is the target, and all before it the input."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.data.readers.columns import columns
from meshrun.data.readers.columns.columns import BadRowError
from meshrun.data.readers.formats.table import Rows, Table
from meshrun.data.readers.read_options import SIDES, ReadOptions

# The columns that hold a chat, in its order.
_COLUMNS = (["messages"], ["conversations"], ["conversation"], ["prompt", "completion"], ["prompt"])
_KEYS = (("role", "content"), ("from", "value"))  # OpenAI's, and ShareGPT's.
_USER, _ASSISTANT = "user", "assistant"
_ROLES = {
    **dict.fromkeys((_USER, "human", "prompter"), _USER),
    **dict.fromkeys((_ASSISTANT, "gpt", "chatgpt", "bot", "model"), _ASSISTANT),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def as_pairs(table: Table, options: ReadOptions, needs_target: bool) -> Table:
    """Returns the table with an input and a target, if it has chats and no flag names a column."""
    chat = next((names for names in _COLUMNS if _hold_turns(table, names)), None)
    has_own_columns = set(columns.names_asked_for(options, needs_target)) - set(SIDES)
    if not chat or has_own_columns:
        return table

    def rows(_needed: Sequence[str]) -> Rows:
        for place, row in table.rows(chat):
            try:
                yield (
                    place,
                    row if isinstance(row, BadRowError) else row | _pair(row, chat, needs_target),
                )
            except BadRowError as error:
                yield place, error

    form = f"{table.form} of chats, whose last reply is the target"
    return Table(form, list(SIDES), [dict.fromkeys(SIDES, "")], rows)


def _hold_turns(table: Table, names: Sequence[str]) -> bool:
    def is_chat(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and _keys_of(value[0]) is not None

    return any(all(is_chat(row.get(name)) for name in names) for row in table.sample)


def _keys_of(turn: Any) -> tuple[str, str] | None:
    return next((keys for keys in _KEYS if isinstance(turn, dict) and keys[0] in turn), None)


def _pair(row: Mapping[str, Any], names: Sequence[str], needs_target: bool) -> dict[str, Any]:
    for name in names:
        if not isinstance(row.get(name), list):
            raise BadRowError(f"{name!r} is missing or is not a list of turns")
    turns = [_turn(one) for name in names for one in row[name]]
    replies = [at for at, (role, _) in enumerate(turns) if role == _ASSISTANT]
    # In predicting, a chat that ends with the user's turn is to be answered.
    has_reply = replies and (needs_target or replies[-1] == len(turns) - 1)
    asked, reply = (turns[: replies[-1]], turns[replies[-1]][1]) if has_reply else (turns, None)
    asked = [(role, text) for role, text in asked if text]
    if not asked:
        raise BadRowError("the chat has nothing to reply to")
    # One question reads as a line of text does, so that the trained model takes such lines too.
    is_plain = [role for role, _ in asked] == [_USER]
    text = asked[0][1] if is_plain else "\n".join(f"{role}: {text}" for role, text in asked)
    return {"input": text, "target": reply}


def _turn(turn: Any) -> tuple[str, str]:
    keys = _keys_of(turn)
    if not (keys and isinstance(turn[keys[0]], str)):
        raise BadRowError("a turn has no role")
    role, content = turn[keys[0]].strip().lower(), turn.get(keys[1])
    if role not in _ROLES:  # It might be the assistant's, misspelled.
        raise BadRowError(f"a turn has the role {role[:30]!r}", "Call it user, assistant or system")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if turn.get("tool_calls") or not all(isinstance(text, str) for text in texts):
        raise BadRowError(f"a turn of {role!r} lacks its text, or has a tool call or an image")
    return _ROLES[role], "\n".join(map(str, texts)).strip()
