"""A plain PyTorch loop and PEFT, for the checks of fine-tuning and distillation. In .venv-peers.

python fine_tune.py new_adapters MODEL FOLDER
python fine_tune.py losses MODEL REQUEST.json RESULT.json [ADAPTERS]
python fine_tune.py scores MODEL REQUEST.json RESULT.json [ADAPTERS]
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


def load(name: str, adapters: str | None = None) -> torch.nn.Module:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    if adapters:
        model = peft.PeftModel.from_pretrained(model, adapters, is_trainable=True)
    return model.eval()  # No dropout.


def tensors(pairs: list[list[list[int]]]) -> dict[str, torch.Tensor]:
    inputs, targets = ([torch.tensor(ids) for ids in side] for side in zip(*pairs, strict=True))
    ids = pad_sequence(inputs, batch_first=True, padding_value=-1)
    labels = pad_sequence(targets, batch_first=True, padding_value=-100)
    return {"input_ids": ids.clamp(0), "attention_mask": ids >= 0, "labels": labels}


def new_adapters(name: str, folder: str) -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM", r=4, lora_alpha=12, target_modules=["q", "v", "wo"]
    )
    peft.get_peft_model(load(name), config).save_pretrained(folder)


def divergence(ours: torch.Tensor, theirs: torch.Tensor, temperature: float) -> torch.Tensor:
    both = [torch.log_softmax(logits / temperature, -1) for logits in (ours, theirs)]
    return temperature**2 * torch.nn.functional.kl_div(
        *both, reduction="batchmean", log_target=True
    )


def losses(model: torch.nn.Module, request: dict) -> list[float]:
    teacher = load(request["teacher"]) if "teacher" in request else None
    if kept := request.get("decoder_layers"):
        model.decoder.block = torch.nn.ModuleList(model.decoder.block[index] for index in kept)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    spared = {name for name in trained if "layer_norm" in name or "bias" in name}
    groups = [
        {"params": [trained[name] for name in trained if name not in spared]},
        {"params": [trained[name] for name in spared], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups, lr=request["learning_rate"], weight_decay=request["weight_decay"]
    )
    schedule = transformers.get_scheduler(
        request["schedule"], optimizer, request["warmup_steps"], len(request["batches"])
    )
    found = []
    for pairs in request["batches"]:
        batch = tensors(pairs)
        logits = model(**batch, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1),
            batch["labels"].flatten(),
            label_smoothing=request["label_smoothing"],
        )
        if teacher:
            with torch.no_grad():
                taught = teacher(**batch, use_cache=False).logits
            real, share = batch["labels"] >= 0, request["true_target_share"]
            soft = divergence(logits[real], taught[real], request["teacher_temperature"])
            loss = share * loss + (1 - share) * soft
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), request["max_grad_norm"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


@torch.no_grad()
def scores(model: torch.nn.Module, request: dict) -> list[float]:
    return [-model(**tensors([pair])).loss.item() * len(pair[1]) for pair in request["pairs"]]


def main(task: str, name: str, first: str, result: str = "", adapters: str | None = None) -> None:
    if task == "new_adapters":
        new_adapters(name, first)
        return
    compute = {"losses": losses, "scores": scores}[task]
    found = compute(load(name, adapters), json.loads(Path(first).read_text()))
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
