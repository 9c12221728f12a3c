"""The step at which a run ends."""

from meshrun.checkpoints import saved_values
from meshrun.data.batches import FileData, TrainingData
from meshrun.errors import UsageError
from meshrun.settings.sections import RunSettings
from meshrun.training.resume import ResumePoint

_MOST_EPOCHS = 1000  # Each is packed before the first step, to count the run's steps.


def check_epochs(epochs: int | None, model_dir: str | None) -> None:
    """Refuses too many epochs, unless the run in this directory was begun with as many."""
    if not epochs or epochs <= _MOST_EPOCHS:
        return
    if not model_dir or saved_values.bindings(model_dir).get("meshrun/epochs") != epochs:
        raise UsageError(
            f"--epochs may be at most {_MOST_EPOCHS:,}, not {epochs:,}, since their steps are "
            "counted before the first. For a longer run use --steps, which repeats the data."
        )


def last_step(
    asked: RunSettings,
    data: TrainingData | None,
    rows: int,
    first: int,
    resumed: ResumePoint | None,
) -> int | None:
    """Returns the earlier of the ends that --steps and --epochs give, or None without either."""
    ends = [first + asked.steps] if asked.steps else []
    if asked.epochs and isinstance(data, FileData):
        # From the saved position, since the steps before it may have had another batch size.
        position = resumed and resumed.data_position
        start = resumed.step - resumed.steps_to_replay if resumed and position else first
        ends.append(start + data.steps_left(rows, position or None))
    elif asked.epochs and data:
        raise UsageError("--epochs counts passes over a --train_file. For this data, use --steps.")
    return min(ends, default=None)
