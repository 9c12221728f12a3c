"""The decoding loop: continuous batching, search and controls."""
