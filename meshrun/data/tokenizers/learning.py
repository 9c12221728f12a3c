"""Learns a SentencePiece vocabulary from text, with T5's ids and settings."""

import heapq
import io
import random
import re
import string
import unicodedata
from collections.abc import Iterable

import sentencepiece

from meshrun.data.tokenizers.token_ids import EOS, PAD, UNKNOWN
from meshrun.errors import UsageError, summarize

# SentencePiece skips long lines, so texts are cut up, at a space where there is one.
_STRETCH = re.compile(r"\S.{0,199}(?=\s|$)|\S.{0,199}", re.DOTALL)
_ALWAYS_KNOWN = string.ascii_letters + string.digits + string.punctuation


def sample(texts: Iterable[str], most: int, seed: int) -> list[str]:
    """Returns stretches from all over the texts, and never holds more than `most`."""
    draw = random.Random(seed).random
    composed = (unicodedata.normalize("NFC", text) for text in texts)  # Or the cuts would move.
    stretches = (match[0] for text in composed for match in _STRETCH.finditer(text))
    return heapq.nsmallest(most, stretches, key=lambda _: draw())


def learn(stretches: list[str], size: int, byte_fallback: bool) -> bytes:
    """Returns the file of a unigram model with `size` pieces."""
    file = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(stretches),
            model_writer=file,
            vocab_size=size,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNKNOWN,
            bos_id=-1,
            character_coverage=0.99995,
            required_chars=_ALWAYS_KNOWN,
            byte_fallback=byte_fallback,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            problem = f"The text has only enough for {most[1]} pieces. Lower --size, or add text."
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            problem = f"The text's characters alone need {least[1]} pieces. Raise --size."
        else:
            problem = f"SentencePiece cannot learn from this text: {summarize(error)}"
        raise UsageError(problem) from error
    return file.getvalue()
