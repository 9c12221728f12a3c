"""Vocabularies: SentencePiece, bytes and tokenizer.json."""

from meshrun.data.tokenizers.vocabulary import EOS, Bytes, Vocabularies, Vocabulary, from_spec
