"""Vocabularies: SentencePiece, bytes and tokenizer.json."""
