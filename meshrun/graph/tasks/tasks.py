"""Looks up seqio tasks and mixtures."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from meshrun.cluster.hosts import Share
from meshrun.errors import UsageError, suggest
from meshrun.libraries.compat import mtf_dataset, seqio


def is_registered(name: str) -> bool:
    if name not in _names():
        importlib.import_module("t5.data.mixtures")  # Registers t5's own tasks.
    return name in _names()


def find(name: Any, origin: object) -> Any:
    if not isinstance(name, str) or not is_registered(name):
        raise UsageError(
            f"{origin}: no task or mixture is called {name!r}.{suggest(str(name), _names())} "
            "Name the module that registers it with --module_import, or use a plain file."
        )
    return seqio.get_mixture_or_task(name)


def sharded_dataset(
    task: Any,
    share: Share,
    lengths: Mapping[str, int],
    split: str,
    seed: int,
    use_cached: bool,
    pack: bool,
    shuffle: bool = True,
    before_packing: Callable[[Any], Any] = lambda examples: examples,
) -> Any:
    """Returns one host's part of what t5's `mesh_train_dataset_fn` gives."""
    dataset = task.get_dataset(
        lengths,
        split=split,
        use_cached=use_cached,
        shuffle=shuffle,
        seed=seed,
        num_epochs=None,
        shard_info=seqio.ShardInfo(share.index, share.count) if share.count > 1 else None,
    )
    features = {name: f for name, f in task.output_features.items() if name in dataset.element_spec}
    return mtf_dataset.pack_or_pad(
        before_packing(dataset).map(lambda example: {name: example[name] for name in features}),
        lengths,
        pack=pack,
        feature_keys=tuple(features),
        ensure_eos={name for name, feature in features.items() if feature.add_eos},
    )


def needs_download(task: Any) -> bool:
    return any(isinstance(one.source, seqio.TfdsDataSource) for one in seqio.get_subtasks(task))


def _names() -> set[str]:
    return {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}
