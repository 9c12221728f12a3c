"""Times Transformers on PyTorch on the shapes of a saved T5 1.1 step, as tools/replay.py does.

    python tools/replay_transformers.py [--compile] [--batch 128] [--microbatches 2]

The defaults are T5 1.1 base without dropout, in bfloat16 autocast, with Adafactor.
"""

import argparse
import statistics
import time

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12}
    shapes = {"batch": 128, "microbatches": 2, "inputs": 512, "targets": 114, "steps": 10}
    for name, default in (sizes | shapes).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true")
    flags = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.T5Config(
        **{name: getattr(flags, name) for name in sizes},
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        dropout_rate=0.0,
        decoder_start_token_id=0,
        use_cache=False,
    )
    with torch.device(device):
        model = transformers.T5ForConditionalGeneration(config).train()
        rows = flags.batch // flags.microbatches
        inputs, labels = (torch.randint(3, 32000, (rows, n)) for n in (flags.inputs, flags.targets))
    optimizer = transformers.Adafactor(model.parameters(), lr=1e-3, relative_step=False)
    forward = torch.compile(model) if flags.compile else model
    times = []
    for _ in range(flags.steps + 2):
        began = time.perf_counter()
        for _ in range(flags.microbatches):
            with torch.autocast(device, torch.bfloat16):
                loss = forward(input_ids=inputs, labels=labels).loss / flags.microbatches
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the device.
        times.append(time.perf_counter() - began)
    times = times[2:]
    print(
        f"devices      {device}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    print(
        f"step time    {statistics.median(times):.4f} s (from {min(times):.4f} to {max(times):.4f})"
    )
    if device == "cuda":
        print(
            f"memory       {torch.cuda.max_memory_allocated() / 2**30:.2f} "
            f"GiB on {torch.cuda.get_device_name()}"
        )


if __name__ == "__main__":
    main()
