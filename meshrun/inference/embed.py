"""A vector for each text, or for each of its tokens, from the encoder of any T5."""

import re
from collections.abc import Sequence

import numpy as np

from meshrun.checkpoints import Adapted
from meshrun.data.readers import ReadOptions
from meshrun.data.readers.columns.templates import Filled
from meshrun.data.readers.input_files import SeveralInputs
from meshrun.data.readers.text_lines import STANDARD_INPUT
from meshrun.data.tokenizers import Vocabulary, token_ids
from meshrun.data.writers import line_output, vector_output
from meshrun.errors import UsageError
from meshrun.inference import encoder_states, program_kinds, score
from meshrun.inference.pooling import NONE, POOLINGS
from meshrun.inference.progress import Progress
from meshrun.inference.text_model import TextModel
from meshrun.inference.trained_model import TrainedModel
from meshrun.io import console
from meshrun.models import sentence_modules
from meshrun.models.sentence_modules import Dense, Modules

_TEXTS_FOR_ONE_UNPOOLED = 16  # In a window, whose results are all held at once.


class Embedder:
    """Follows the model's sentence-transformers modules, except where an argument is not None."""

    def __init__(
        self, model: TextModel, pooling: str | None, normalize: bool | None, prompt: str | None
    ) -> None:
        program_kinds.check_states(model.model)
        own = _modules_of(model)
        layers = () if pooling == NONE else own.layers
        if normalize is not None:
            ending = (sentence_modules.normalize,)
            layers = layers[:-1] if layers[-1:] == ending else layers
            layers += ending if normalize else ()
        self._model = model
        self._modules = own._replace(
            poolings=(pooling,) if pooling else own.poolings,
            layers=layers,
            prompt=own.prompt if prompt is None else prompt,
        )
        if pooling and len(own.poolings) > 1 and any(isinstance(one, Dense) for one in layers):
            raise UsageError(
                f"The model's dense layer takes {len(own.poolings)} poolings side by side, so it "
                f"cannot take {pooling} alone. Leave the pooling to the model, or choose none."
            )
        self.is_pooled = pooling != NONE
        self.weight_in_a_window = 1 if self.is_pooled else _TEXTS_FOR_ONE_UNPOOLED
        self._reads_residues = _has_only_residues(model.vocabularies.inputs)

    def __str__(self) -> str:
        if not self.is_pooled:
            return "each token's state"
        steps = [f"{' and '.join(self._modules.poolings)} pooling"]
        for layer in self._modules.layers:
            steps += ["a dense layer"] if isinstance(layer, Dense) else []
            steps += ["length 1"] if layer is sentence_modules.normalize else []
        return ", ".join(steps)

    def __call__(self, texts: Sequence[str], progress: Progress) -> list[np.ndarray]:
        """Returns each text's float32 vector or, without pooling, its [tokens, d_model]."""
        model, modules = self._model, self._modules
        skipped = 0
        if modules.prompt and not modules.pools_prompt:
            skipped = len(model.vocabularies.inputs.encode([self._as_read("").strip()])[0])
        found = {}
        inputs = model.encode("inputs", list(map(self._as_read, texts)))
        for number, states in encoder_states.of(model, inputs):
            found[number] = self._pool(states, skipped) if self.is_pooled else states.copy()
            progress.add()
        ordered = [found[number] for number in range(len(texts))]
        if not self.is_pooled:
            return list(map(self._through_layers, ordered))
        return list(self._through_layers(np.stack(ordered, dtype=np.float32)))

    def _as_read(self, text: str) -> str:
        if self._reads_residues and re.fullmatch(r"[A-Za-z\s]+", text):
            text = " ".join("".join(text.upper().split()))
        if prompt := self._modules.prompt:
            spans = text.spans if isinstance(text, Filled) else [(0, len(text))]
            text = Filled.of(prompt + text, [[at + len(prompt) for at in one] for one in spans])
        return text.lower() if self._modules.lowercases else text

    def _pool(self, states: np.ndarray, skipped: int) -> np.ndarray:
        first = min(skipped, len(states) - 1)
        return np.concatenate([POOLINGS[n](states[first:], first) for n in self._modules.poolings])

    def _through_layers(self, vectors: np.ndarray) -> np.ndarray:
        for layer in self._modules.layers:
            if isinstance(layer, Dense) and len(layer.matrix) != vectors.shape[-1]:
                raise UsageError(
                    f"The model's dense layer takes {len(layer.matrix)} numbers, and is given "
                    f"{vectors.shape[-1]}. Download or copy the model again."
                )
            vectors = layer(vectors)
        return vectors


def _modules_of(model: TextModel) -> Modules:
    source = model.runner.weights.source
    assert source is not None
    for one in [source, *([source.base] if isinstance(source, Adapted) else [])]:
        if sentence_modules.is_in(one.folder):
            return sentence_modules.read(one.folder, one.name)
    return Modules()


def _has_only_residues(vocabulary: Vocabulary) -> bool:
    """Whether every word is one capital, as in ProtT5. Unspaced, a protein is one unknown token."""
    words = (piece for piece in vocabulary.pieces[3:] if not token_ids.SENTINEL.search(piece))
    return "▁A" in vocabulary.pieces[:99] and all(re.fullmatch("▁[A-Z]?", word) for word in words)


def embed_file(
    trained: TrainedModel,
    patterns: Sequence[str],
    output_file: str,
    pooling: str | None,
    normalize: bool | None,
    prompt: str | None,
) -> None:
    """Runs `meshrun embed`."""
    model = trained.model
    files = SeveralInputs(patterns, ReadOptions.of(trained.settings), needs_target=False)
    is_piped, is_printed = STANDARD_INPUT in patterns, output_file == line_output.STANDARD_OUTPUT
    for _ in trained.each_checkpoint():
        embed = Embedder(model, pooling, normalize, prompt)
        console.say(f"Embedding: {embed}")
        windows = score.windows_of(
            model, files, embed.weight_in_a_window, may_wait=is_piped, grow=is_printed
        )
        count = 0
        with (
            vector_output.writer(output_file, files) as write,
            Progress("text", is_shown=not (is_piped or is_printed)) as progress,
        ):
            for window in windows:
                write(window, embed([record.input for record in window], progress))
                count += len(window)
            line_output.require_some(count, console.listed(patterns))
        line_output.report_written(count, "embedding", output_file)
