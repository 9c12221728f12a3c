"""Warns when a run wastes its devices, and names the remedy."""

from collections.abc import Mapping

from meshrun.io import console
from meshrun.telemetry.throughput import Tally

_WINDOW_STEPS, _WINDOW_SECONDS = 5, 5.0  # Both, so that one hiccup is no finding.
_INPUT_SHARE, _INPUT_SECONDS = 0.25, 1.0
_REAL_TOKEN_SHARE = 0.5
_LOW_MFU = 0.1
_STEPS_THAT_COMPILE = 3
_UNEVEN_RATIO = 2.0
_BUSY_SECONDS = 0.05  # Below this, a trace shows mostly how the devices were started.


class Health:
    """Gives each kind of warning once."""

    def __init__(self, positions_per_step: int, seconds_at_peak: float | None) -> None:
        self._positions, self._seconds_at_peak = positions_per_step, seconds_at_peak
        self._window = Tally()
        self._steps_that_compiled = 0
        self.warnings: dict[str, str] = {}

    def add(self, step: Tally, compilations: int, is_last: bool) -> None:
        """Counts a step after the first, and the programs that were compiled during it."""
        self._steps_that_compiled += compilations > 0
        if self._steps_that_compiled >= _STEPS_THAT_COMPILE:
            self._warn(
                "recompiling",
                "The run keeps compiling. The training step is compiled once, so this is other "
                "jax code, as in a data function. Give it fixed shapes; JAX_LOG_COMPILES=1 with "
                "--verbose names it.",
            )
        self._window = window = self._window + step
        if window.steps >= _WINDOW_STEPS and (window.seconds >= _WINDOW_SECONDS or is_last):
            self._judge(window)
            self._window = Tally()

    def compare_memory(self, used: Mapping[str, int]) -> None:
        if uneven := _extremes(used):
            most, least = uneven
            self._warn(
                "uneven",
                f"The run is spread unevenly: {most} has used {console.size(used[most])}, and "
                f"{least} only {console.size(used[least])}. Check for code of your own that "
                "puts arrays on one device.",
            )

    def compare_busy_time(self, seconds: Mapping[str, float]) -> None:
        uneven = _extremes(seconds)
        if uneven and seconds[uneven[0]] >= _BUSY_SECONDS:
            most, least = uneven
            self._warn(
                "uneven",
                f"The run is spread unevenly: {most} was busy for {seconds[most]:.3g} s of a step, "
                f"and {least} for {seconds[least]:.3g} s. Each waits for the slowest: use equal "
                "devices that no other job shares. `meshrun doctor` times each.",
            )

    def _judge(self, window: Tally) -> None:
        real = window.tokens / (window.steps * self._positions)
        if real < _REAL_TOKEN_SHARE:
            self._warn(
                "padding",
                f"The batches are mostly padding: {real:.0%} of their positions hold tokens. Pack "
                "the examples, or lower --input_sequence_length and --target_sequence_length to "
                "the data's proportions.",
            )
        if window.input_wait_share > _INPUT_SHARE and window.input_seconds >= _INPUT_SECONDS:
            self._warn(
                "input",
                f"The run is input-bound: it waits for data {window.input_wait_share:.0%} of the "
                "time. Cache the task, give its map() calls num_parallel_calls, move the data "
                "nearer, or use --train_file, which is tokenized once.",
            )
        elif (peak := self._seconds_at_peak) and (share := window.utilization(peak)) < _LOW_MFU:
            self._warn(
                "utilization",
                f"The devices run far below their peak, at {share:.1%} of it (MFU). Try a "
                "larger --batch_size, larger microbatches, less model parallelism or "
                "--precision=bfloat16. --profile_steps=5:7 shows where the time goes.",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self.warnings:
            self.warnings[kind] = message
            console.warn(message)


def _extremes(amounts: Mapping[str, float]) -> tuple[str, str] | None:
    """Returns the devices with the most and the least, if they are far apart."""
    ranked = sorted(amounts, key=amounts.__getitem__)
    if ranked and amounts[ranked[-1]] > _UNEVEN_RATIO * amounts[ranked[0]]:
        return ranked[-1], ranked[0]
    return None
