"""Turns tokenized examples into packed, shuffled, resumable batches."""

from meshrun.data.batches.file_data import FileData
from meshrun.data.batches.source import Batch, TrainingData
