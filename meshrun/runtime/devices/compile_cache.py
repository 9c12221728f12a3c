"""jax's cache of compiled programs: where it is, and when it must not be used."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from meshrun.cluster import hosts
from meshrun.io import cache, console, storage

_FOLDER = "jax_compilation_cache_dir"
_IS_ENABLED = "jax_enable_compilation_cache"
_COMPILE_TOGETHER = ("gpu",)


def choose_folder() -> None:
    """Points jax at meshrun's cache, unless the user has named a folder."""
    if not jax.config.values[_FOLDER]:
        cache.trim("compiled")
        jax.config.update(_FOLDER, cache.shared_folder("compiled") or str(cache.folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if not storage.is_local(jax.config.values[_FOLDER]):
        # jax would have XLA keep its autotuning there too, and XLA can open no bucket.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def avoid_if_hosts_compile_together(platform: str) -> None:
    """Switches the cache off on several GPU hosts.

    They divide a program's autotuning, so one that found it cached would stall the rest. Only
    process 0 writes the cache, and a shared folder is no guarantee, since keys can differ between
    hosts. Nor can each host tune alone: they might order their collectives differently.
    """
    if hosts.share().count > 1 and platform in _COMPILE_TOGETHER and jax.config.values[_IS_ENABLED]:
        jax.config.update(_IS_ENABLED, False)
        compilation_cache.reset_cache()  # jax reads the setting only once.
        console.detail("GPU hosts compile together, so no compiled program is kept or reused.")
