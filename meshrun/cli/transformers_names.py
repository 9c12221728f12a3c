"""What meshrun has in place of the arguments of Transformers' `generate`, Trainer and scripts."""

from collections.abc import Collection

from meshrun.errors import suggest

# Each of our names, with theirs.
_COUNTERPARTS = {
    "beam_size": "num_beams generation_num_beams",
    "max_decode_length": "max_new_tokens max_length generation_max_length val_max_target_length",
    "min_decode_length": "min_new_tokens min_length",
    "keep_top_k": "top_k",
    "model_dir": "output_dir",
    "pretrained": "model_name_or_path model_name",
    "vocabulary": "tokenizer_name tokenizer",
    "eval_file": "validation_file eval_dataset test_file",
    "input_column": "text_column",
    "target_column": "summary_column",
    "input_sequence_length": "max_source_length max_input_length max_seq_length",
    "target_sequence_length": "max_target_length",
    "epochs": "num_train_epochs",
    "steps": "max_steps",
    "schedule": "lr_scheduler_type",
    "optimizer": "optim adafactor",
    "label_smoothing": "label_smoothing_factor",
    "dropout": "dropout_rate",
    "log_every": "logging_steps logging_strategy",
    "eval_every": "eval_steps eval_strategy evaluation_strategy",
    "eval_examples": "max_eval_samples",
    "eval_metric": "metric_for_best_model",
    "keep_best": "load_best_model_at_end",
    "early_stopping": "early_stopping_patience",
    "precision": "bf16 fp16 dtype torch_dtype",
    "recompute": "gradient_checkpointing",
    "shard_state": "fsdp deepspeed",
    "device": "use_cpu no_cuda device_map",
    "seed": "data_seed",
    "lora_rank": "lora_r",
    "lora_targets": "target_modules lora_target_modules",
    "log_probs": "output_scores",
}
# Those that need more than another name. A name in braces is one of ours.
_ADVICE = {
    "do_sample": "A {temperature} above 0 samples.",
    "num_return_sequences": "Give {num_samples}, or {n_best} for beams.",
    "bad_words_ids suppress_tokens": "Give the words themselves, as {banned_words}.",
    "decoder_input_ids forced_decoder_ids": "Give the text itself, as {forced_prefix}.",
    "load_in_8bit": "Give int8 as the {precision}.",
    "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps "
    "auto_find_batch_size": "{batch_size} is the whole batch, which is split to fit the devices.",
    "warmup_ratio": "Give {warmup_steps}.",
    "source_prefix": "Put it in an {input_template}, as in 'summarize: {{input}}'.",
    "dataset_name dataset_config_name train_dataset": (
        "{train_file} takes a file, a folder or hf://datasets/OWNER/NAME."
    ),
    "save_steps save_strategy": "Give {save_every_minutes}, or bind run.save_checkpoints_steps.",
    "save_total_limit": "Bind run.keep_checkpoint_max with {gin_param}.",
    "logging_dir run_name": (
        "A run writes metrics.jsonl and TensorBoard's events in its {model_dir}, whose name it has "
        "in the trackers of {report_to}."
    ),
    "greater_is_better": "Higher is better but for the loss, unless you give {lower_is_better}.",
    "compute_metrics": "Give a function of the targets and the predictions in {metrics}.",
    "resume_from_checkpoint overwrite_output_dir": (
        "The same command resumes the run in its {model_dir}, and a new one starts afresh."
    ),
    "do_train do_eval do_predict": "The commands are train, eval and predict.",
    "predict_with_generate": "Validation and eval always generate.",
    "push_to_hub hub_model_id": "`meshrun export --format huggingface` writes a folder to upload.",
    "group_by_length pad_to_max_length padding truncation": (
        "Examples are packed or sorted by their length without being asked."
    ),
    "num_beam_groups diversity_penalty penalty_alpha typical_p min_p epsilon_cutoff eta_cutoff "
    "force_words_ids forced_bos_token_id forced_eos_token_id "
    "encoder_no_repeat_ngram_size encoder_repetition_penalty stop_strings max_time use_cache "
    "dataloader_num_workers preprocessing_num_workers remove_unused_columns torch_compile tf32 "
    "trust_remote_code load_in_4bit local_rank disable_tqdm": (
        "meshrun has no counterpart, so leave it out."
    ),
}
_OURS = {theirs: ours for ours, names in _COUNTERPARTS.items() for theirs in names.split()}
_SENTENCES = {theirs: text for names, text in _ADVICE.items() for theirs in names.split()}


class _Spelled(dict[str, str]):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __missing__(self, name: str) -> str:
        return self._prefix + name


def hint(name: str, known: Collection[str]) -> str:
    """Returns a sentence, after a space, for a flag or keyword that is not `known`; or nothing."""
    plain, prefix = name.lstrip("-").replace("-", "_"), "--" * name.startswith("-")
    if plain in _SENTENCES:
        return f" That is Transformers' name. {_SENTENCES[plain].format_map(_Spelled(prefix))}"
    if plain not in _OURS:
        return suggest(name, known)
    ours = prefix + _OURS[plain]
    elsewhere = "" if ours in known else ", which does not apply here"
    return f" That is Transformers' name for {ours}{elsewhere}."
