"""Imports TensorFlow so that it stays off the accelerators, and off the metadata server."""

import contextlib
import importlib
import os
import pathlib
import sys

from meshrun.libraries import quiet, versions


def _on_google_cloud() -> bool:
    with contextlib.suppress(OSError):
        return "Google" in pathlib.Path("/sys/class/dmi/id/product_name").read_text()
    return False


def _load_jaxs_cuda_libraries() -> None:
    """Loads jax's CUDA libraries before TensorFlow can load others: the first of a name wins."""
    for version in ("13", "12"):
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module(f"jax_plugins.xla_cuda{version}")._load_nvidia_libraries()
            return


# Anywhere else, TensorFlow would wait on a metadata server that does not exist.
if not _on_google_cloud():
    os.environ.setdefault("NO_GCE_CHECK", "true")

if "tensorflow" not in sys.modules and os.environ.get("JAX_PLATFORMS") != "cpu":
    _load_jaxs_cuda_libraries()

with quiet.importing():
    import tensorflow as tf

if not versions.has_estimator():
    # TensorFlow would take the accelerator memory that XLA needs. The call fails where the
    # caller's own code has already run an op, and then it is too late to matter.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
