"""A trained model that stays loaded between calls."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import numpy as np

from meshrun.api import arguments, decoding
from meshrun.api.decoding import Setting
from meshrun.checkpoints import OPERATIVE_CONFIG, stores
from meshrun.cli.commands import USING_A_MODEL
from meshrun.cli.parser import SWITCH, Parser
from meshrun.commands import requests
from meshrun.data.readers import ReadOptions
from meshrun.errors import UsageError
from meshrun.inference import choices as choosing
from meshrun.inference import rank_prompt
from meshrun.inference.pooling import CHOICES as POOLING_CHOICES
from meshrun.inference.progress import Progress
from meshrun.inference.results import Generation, Ranked
from meshrun.io import console, storage
from meshrun.launch import route
from meshrun.launch.builder import ReopeningBuilder
from meshrun.libraries import quiet
from meshrun.models import hub, huggingface, locate
from meshrun.settings import Request

if TYPE_CHECKING:  # It imports jax, which must not load before its logs are silenced.
    from meshrun.inference.text_model import TextModel


class DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...


# Rows with columns need an input template.
Inputs = Iterable[str] | Iterable[Mapping[str, Any]] | DataFrame


class Model:
    """What `meshrun.load` returns. It keeps its weights and its compiled programs."""

    def __init__(self, name: str, step: int, model: "TextModel", verbose: bool) -> None:
        self.name = name
        self.step = step
        self._model = model
        self._verbose = verbose
        self._reading = ReadOptions(input_template=model.runner.job.settings.model.input_template)

    @property
    def input_template(self) -> str | None:
        """What makes each input into the text that the model reads."""
        return self._reading.input_template or None

    def __repr__(self) -> str:
        platform = self._model.runner.job.target.platform
        return f"<meshrun.Model {self.name} at step {self.step} on {platform}>"

    def predict(
        self, inputs: Inputs, *, choices: Iterable[str] | None = None, **settings: Setting
    ) -> list[str]:
        """Returns a prediction for each input, in order. With `choices`, the likeliest of those.

        `settings` are those of `generate`, and hold for this call alone.
        """
        asked = decoding.parse("predict", settings, ["choices"])
        if choices is not None:
            options = choosing.validate(arguments.texts("choices", choices), asked.names)
            return list(map(choosing.likeliest, self.choice_probabilities(inputs, options)))
        return list(self._decoded(inputs, asked))

    @overload
    def generate(
        self, inputs: Inputs, *, stream: Literal[False] = False, **settings: Setting
    ) -> list[Generation]: ...

    @overload
    def generate(
        self, inputs: Inputs, *, stream: Literal[True], **settings: Setting
    ) -> Iterator[Generation]: ...

    def generate(
        self, inputs: Inputs, *, stream: bool = False, **settings: Setting
    ) -> Iterable[Generation]:
        """Returns each input's `Generation`, in order. With `stream`, it yields them as they come.

        `settings` are the flags for decoding, such as `beam_size` or `banned_words`, and `n_best`,
        `num_samples`, `mbr`, `seed` and `progress`. `forced_prefix` may have a text for each input.
        Calls that sample go on drawing new samples, unless they have a `seed`.
        """
        asked = decoding.parse("generate", settings, ["stream"], log_probs=True)
        results = self._decoded(inputs, asked, stream)
        return results if stream else list(results)

    def choice_probabilities(
        self, inputs: Inputs, choices: Iterable[str]
    ) -> list[dict[str, float]]:
        """Returns, for each input, the probability of each choice as its target. They sum to 1."""
        texts = list(self._texts(inputs))
        options = choosing.validate(arguments.texts("choices", choices))
        with self._call() as model, Progress("input", len(texts)) as progress:
            choosing.require_distinct_tokens(model, options)
            found = []
            for window in model.runner.windows(texts, choosing.weight_in_a_window(options)):
                found += choosing.probabilities(model, window, options)
                progress.add(len(window))
            return found

    def score(self, inputs: Inputs, targets: Iterable[str]) -> list[float]:
        """Returns the natural log of each target's probability given its input, EOS included."""
        texts, answers = list(self._texts(inputs)), arguments.texts("targets", targets)
        if len(texts) != len(answers):
            raise UsageError(
                f"inputs has {len(texts):,} and targets has {len(answers):,}. "
                "Give one target for each input."
            )
        with self._call() as model, Progress("score", len(texts)) as progress:
            scores = []
            for window in model.runner.windows(zip(texts, answers, strict=True)):
                scores += model.score(model.scored_examples(window), use_predict_fn=True)
                progress.add(len(window))
            return scores

    def embed(
        self,
        texts: Inputs,
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt: str | None = None,
    ) -> Any:
        """Returns a float32 array of [texts, width], from the model's encoder.

        The keywords are `meshrun embed`'s flags. With `pooling="none"`, it returns a list that has
        [tokens, d_model] for each text.
        """
        if pooling not in (None, *POOLING_CHOICES):
            raise UsageError(
                f"pooling must be one of {', '.join(POOLING_CHOICES)}, not {pooling!r}."
            )
        if not isinstance(prompt, str | None):
            raise UsageError(f"prompt must be a string, not {prompt!r:.80}.")
        inputs = self._texts(texts)
        count = len(inputs) if isinstance(inputs, Sized) else None
        with self._call(needs_decoder=False) as model, Progress("text", count) as progress:
            from meshrun.inference.embed import Embedder

            embed = Embedder(model, pooling, normalize, prompt)
            windows = model.runner.windows(inputs, embed.weight_in_a_window)
            found = [vector for window in windows for vector in embed(window, progress)]
            if not embed.is_pooled:
                return found
            # Without any text, one is embedded to learn the width.
            return np.stack(found or embed([""], progress))[: len(found)]

    def rank(
        self, query: str, passages: Iterable[str], *, answers: Sequence[str] = rank_prompt.ANSWERS
    ) -> list[Ranked]:
        """Returns the passages with their scores for the query, the most relevant first.

        `answers` are the model's words for a relevant passage and for any other.
        """
        if not isinstance(query, str):
            raise UsageError(f"query must be one string, not {query!r:.80}.")
        given, answers = arguments.texts("passages", passages), arguments.texts("answers", answers)
        rank_prompt.check_answers(answers)
        reading = ReadOptions(input_template=self.input_template or rank_prompt.template_for())
        rows = rank_prompt.rows(reading.template("input"), query, given)
        with self._call() as model, Progress("passage", len(given)) as progress:
            from meshrun.inference.rank import relevance

            scores = []
            for window in model.runner.windows(arguments.inputs(rows, reading)):
                scores += relevance(model, window, answers)
                progress.add(len(window))
        return sorted(map(Ranked, range(len(given)), scores, given), key=lambda one: -one.score)

    def _decoded(
        self, inputs: Inputs, asked: decoding.Asked, is_streamed: bool = False
    ) -> Iterator[Any]:
        """Checks a call now, and returns its results, which are decoded as they are read."""
        texts = self._texts(inputs)
        with self._call() as model:
            results = decoding.Call(model, texts, asked).results(is_streamed)

        def one_stretch() -> list[Any]:
            with for_python(self._verbose):  # Never while the caller's own code runs.
                return list(itertools.islice(results, 1 if is_streamed else None))

        def each() -> Iterator[Any]:
            with contextlib.closing(results):
                yield from itertools.chain.from_iterable(iter(one_stretch, []))

        return each()

    def _texts(self, inputs: Inputs) -> Iterable[str]:
        with for_python(self._verbose):
            return arguments.inputs(inputs, self._reading)

    @contextlib.contextmanager
    def _call(self, needs_decoder: bool = True) -> Iterator["TextModel"]:
        """Yields the model with counts of this call alone, and then reports them."""
        if needs_decoder and self._model.runner.job.mode == "embed":
            raise huggingface.no_decoder(self.name)
        model = self._model.counting_afresh()
        with for_python(self._verbose):
            yield model
            model.report_counts()


def load(name: str | os.PathLike[str], **flags: Any) -> Model:
    """Opens a model directory, a checkpoint, a Hugging Face folder or a name on the hub.

    `flags` are those of `meshrun predict` that describe a model, its devices and its decoding,
    such as `checkpoint_step="best"`, `device="cpu"`, `beam_size=4` or `input_template=""`.
    """
    if not (isinstance(name, str | os.PathLike) and os.fspath(name)):
        raise UsageError(f"meshrun.load needs a path or a hub name, not {name!r}.")
    name = os.fspath(name)
    for keyword in {"model_dir", "pretrained"} & flags.keys():
        raise UsageError(f"meshrun.load takes the model as its first argument, not as {keyword}.")
    has_run = "checkpoint_step" in flags or storage.is_file(os.path.join(name, OPERATIVE_CONFIG))
    # Weights are read at the first call, which may come from another working folder.
    source = "model_dir" if has_run and stores.steps_in(name) else "pretrained"
    parser = Parser("meshrun predict", "")
    for add in USING_A_MODEL:
        add(parser)
    parser.add_argument("--verbose", **SWITCH)
    parser.add_settings("files", only=["input_template"])
    keywords = {source: locate.absolute_name(name), **flags}
    parsed = parser.parse(parser.arguments_for(keywords, "meshrun.load"))
    with (
        for_python(bool(parsed.verbose)),
        hub.asking_once(),
        route.trained_model(_request(parsed), ReopeningBuilder()) as trained,
    ):
        step, weights = next(trained.checkpoints)
        trained.model.runner.use(weights)
        for note in ReadOptions.of(trained.settings).notes(with_target=False):
            console.status(note)
    return Model(name, step, trained.model, bool(parsed.verbose))


def _request(flags: requests.Flags) -> Request:
    """Returns a request to predict or, of an encoder alone, to embed."""
    described = flags.pretrained and locate.open_weights(flags.pretrained, False, flags.lora_base)
    is_encoder = described and locate.is_encoder_alone(described)
    return requests.inference(flags, "embed" if is_encoder else "predict")


@contextlib.contextmanager
def for_python(verbose: bool) -> Iterator[None]:
    """Sends messages to standard error. With `verbose`, it sends all that the command shows."""
    with contextlib.nullcontext() if verbose else quiet.silenced(), console.for_python(verbose):
        yield
