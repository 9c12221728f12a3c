"""The parts, the most valuable first."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    function: str  # As MODULE:FUNCTION. See context.py.
    minutes: float  # Its budget on an H100.
    uses_torch_python: bool = False


MACHINE = Part("machine", "prove_gpu.machine:describe", 1)  # Runs before every list of parts.
PARTS = (
    Part("kernels", "prove_gpu.kernels:check", 1),
    Part("train", "prove_gpu.training:pretrain", 3.5),
    Part("transformers", "prove_gpu.transformers_step:time_steps", 2.5, uses_torch_python=True),
    Part("pairs", "prove_gpu.training:train_on_pairs", 2),
    Part("tune", "prove_gpu.tuning:tune", 2),
    Part("plain", "prove_gpu.training:pretrain_plainly", 2),
    Part("decode", "prove_gpu.decoding:time_passes", 3.5),
    Part("compiled", "prove_gpu.transformers_step:time_compiled_model", 3, uses_torch_python=True),
)
