"""A trained model that stays loaded between calls."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from meshrun.api import arguments
from meshrun.checkpoints import OPERATIVE_CONFIG, stores
from meshrun.cli.commands import USING_A_MODEL
from meshrun.cli.parser import SWITCH, Parser, unknown_keyword
from meshrun.commands import requests
from meshrun.data.readers import ReadOptions
from meshrun.errors import UsageError
from meshrun.inference import choices as choosing
from meshrun.inference.decoding import search_rules
from meshrun.io import console, storage
from meshrun.launch import route
from meshrun.launch.builder import ReopeningBuilder
from meshrun.libraries import quiet
from meshrun.models import locate
from meshrun.settings import Section
from meshrun.settings.sections import FIELDS, names_in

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
        self, inputs: Inputs, *, choices: Iterable[str] | None = None, **settings: float | None
    ) -> list[str]:
        """Returns a prediction for each input, in order. With `choices`, the likeliest of those.

        `settings` are `seed` and the flags for decoding, such as `beam_size` or `top_p`. They hold
        for this call alone. Calls that sample go on drawing new samples, unless they have a `seed`.
        """
        known = [*names_in(Section.DECODING), "seed"]
        for name in settings.keys() - known:
            raise unknown_keyword("predict", name, [*known, "choices"])
        if lists := [name for name, value in settings.items() if isinstance(value, list | tuple)]:
            raise UsageError(f"predict takes one value as {lists[0]}, not {settings[lists[0]]!r}.")
        # As text, so that NumPy's numbers count and the flags' own rules apply.
        given = {
            n: FIELDS[n].from_flag(str(v), "predict") for n, v in settings.items() if v is not None
        }
        seed = given.pop("seed", None)
        if choices is not None:
            options = choosing.validate(arguments.texts("choices", choices), list(given))
            return list(map(choosing.likeliest, self.choice_probabilities(inputs, options)))
        texts = self._texts(inputs)
        with for_python(self._verbose):
            search = search_rules.overridden(self._model.search, given)
            model = self._model.searching(search, seed)
        with self._call(model):
            windows = model.runner.windows(texts)
            return [found[0] for window in windows for found in model.stream(window, 1, 1)]

    def choice_probabilities(
        self, inputs: Inputs, choices: Iterable[str]
    ) -> list[dict[str, float]]:
        """Returns, for each input, the probability of each choice as its target. They sum to 1."""
        texts = self._texts(inputs)
        options = choosing.validate(arguments.texts("choices", choices))
        model = self._model
        with self._call(model):
            choosing.require_distinct_tokens(model, options)
            windows = model.runner.windows(texts)
            return [row for w in windows for row in choosing.probabilities(model, w, options)]

    def score(self, inputs: Inputs, targets: Iterable[str]) -> list[float]:
        """Returns the natural log of each target's probability given its input, EOS included."""
        texts, answers = self._texts(inputs), arguments.texts("targets", targets)
        if len(texts) != len(answers):
            raise UsageError(
                f"inputs has {len(texts):,} and targets has {len(answers):,}. "
                "Give one target for each input."
            )
        model = self._model
        with self._call(model):
            windows = model.runner.windows(zip(texts, answers, strict=True))
            examples = map(model.scored_examples, windows)
            return [value for some in examples for value in model.score(some, use_predict_fn=True)]

    def _texts(self, inputs: Inputs) -> list[str]:
        with for_python(self._verbose):
            return arguments.inputs(inputs, self._reading)

    @contextlib.contextmanager
    def _call(self, model: "TextModel") -> Iterator[None]:
        model.counts.clear()  # An interrupted call may have left some.
        with for_python(self._verbose):
            yield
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
        route.trained_model(requests.inference(parsed, "predict"), ReopeningBuilder()) as trained,
    ):
        step, weights = next(trained.checkpoints)
        trained.model.runner.use(weights)
        for note in ReadOptions.of(trained.settings).notes(with_target=False):
            console.status(note)
    return Model(name, step, trained.model, bool(parsed.verbose))


@contextlib.contextmanager
def for_python(verbose: bool) -> Iterator[None]:
    """Sends messages to standard error. With `verbose`, it sends all that the command shows."""
    with contextlib.nullcontext() if verbose else quiet.silenced(), console.for_python(verbose):
        yield
