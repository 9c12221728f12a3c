"""Times Transformers' training step on the shapes of the pre-training job. Needs no jax.

The weights are float32 and the products bfloat16, as in meshrun. The optimizer is PyTorch's fused
AdamW, one kernel for all weights, where Transformers' Adafactor is a Python loop over them.
"""

import dataclasses
import gc
import statistics
import time
from collections.abc import Iterator, Sequence

import torch
import transformers

from prove_gpu.context import Context, Figures
from prove_gpu.folder import ProofError

_WARM_UP = 2


def time_steps(context: Context) -> Iterator[Figures]:
    """Compiles block by block, which is quick, since one block's code serves all those like it."""
    return _time_variants(context, [("sdpa", "nothing"), ("sdpa", "blocks"), ("eager", "blocks")])


def time_compiled_model(context: Context) -> Iterator[Figures]:
    """Compiles the whole model, which is slow, with the attention whose blocks were faster."""
    earlier = context.figures_of("transformers").get("variants", {}).values()
    timed = [variant for variant in earlier if variant.get("compiled") == "blocks"]
    best = min(timed, key=lambda variant: statistics.median(variant["step_seconds"]), default={})
    variant = (best.get("attention", "sdpa"), "model")
    return _time_variants(context, [variant], best.get("microbatches", 1))


def _time_variants(
    context: Context, variants: Sequence[tuple[str, str]], microbatches: int = 1
) -> Iterator[Figures]:
    """Times each attention with what is compiled, in the fewest microbatches that fit."""
    is_rehearsal = context.prepared["rehearsal"]
    if not (is_rehearsal or torch.cuda.is_available()):
        raise ProofError("PyTorch sees no GPU. Give --torch_python a Python with its CUDA build.")
    yield {"torch": torch.__version__, "transformers": transformers.__version__}
    found = {}
    for attention, compiled in variants:
        if not transformers.T5PreTrainedModel._supports_sdpa:
            attention = "eager"
        name = f"{attention} attention, {compiled} compiled"
        while name not in found:
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            try:
                found[name] = _time(context, attention, compiled, microbatches)
            except Exception as error:  # Another variant may still work.
                if isinstance(error, torch.OutOfMemoryError) and microbatches < 32:
                    microbatches *= 2
                else:
                    found[name] = {"error": f"{type(error).__name__}: {error}"}
        yield {"variants": found}
    if failed := [name for name in found if "error" in found[name]]:
        raise ProofError(f"With {failed[0]}: {found[failed[0]]['error']}")


def _time(context: Context, attention: str, compiled: str, microbatches: int) -> Figures:
    workload, is_rehearsal = context.workload, context.prepared["rehearsal"]
    device = "cpu" if is_rehearsal else "cuda"
    config = transformers.T5Config(
        **dataclasses.asdict(workload.base),
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        dropout_rate=0.0,
        decoder_start_token_id=0,
        use_cache=False,
        attn_implementation=attention,
    )
    with torch.device(device):
        model = transformers.T5ForConditionalGeneration(config).train()
        rows = workload.batch_size // microbatches
        inputs, labels = (torch.randint(3, 32000, (rows, n)) for n in context.prepared["lengths"])
    modules = {
        "nothing": [],
        "blocks": [*model.encoder.block, *model.decoder.block],
        "model": [model],
    }
    for module in modules[compiled]:
        # A rehearsal traces the model, and saves the minutes that generating its code would take.
        module.compile(backend="eager" if is_rehearsal else "inductor", dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if not is_rehearsal:
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(_WARM_UP + workload.transformers_steps):
        began = time.perf_counter()
        for _ in range(microbatches):
            with torch.autocast(device, torch.bfloat16):
                loss = model(input_ids=inputs, labels=labels).loss / microbatches
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the device.
        seconds.append(time.perf_counter() - began)
    return {
        "attention": attention,
        "compiled": compiled,
        "microbatches": microbatches,
        "seconds_to_first_step": seconds[0],
        "step_seconds": seconds[_WARM_UP:],
        "memory_bytes": None if is_rehearsal else torch.cuda.max_memory_allocated(),
    }
