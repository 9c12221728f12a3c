"""Limits what a saved config may do, since it may have come with a downloaded model.

It may describe a model and a run. It may not import the user's or a third party's modules, call
the libraries' functions that read and write files, or say where output goes.
"""

import importlib.machinery
import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Sequence

from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import Assignment, Import, Origin
from meshrun.settings.gin_names import matches

# These only define things. The same packages also hold scripts, which act when imported.
_DEFINING_MODULES = re.compile(
    r"mesh_tensorflow(\.(beam_search|layers|ops|optimize|simd_mesh_impl|utils))?"
    r"|mesh_tensorflow\.transformer(\.(?!main$|\w+_test$)[a-z]\w+)?"
    r"|t5(\.(data|evaluation)(\.(?!test_|\w+_test$)[a-z]\w+)?)?"
    r"|t5\.models(\.(mesh_transformer|mtf_model|utils))?"
    r"|seqio(\.(dataset_providers|feature_converters|metrics|preprocessors|utils|vocabularies))?"
    r"|meshrun\.demo"
)
# Gin, or whatever is given a reference, calls it with the arguments that the config binds.
_MODULES_THAT_USE_FILES = re.compile(
    r"mesh_tensorflow\.transformer\.(utils|dataset|vocabulary|t2t_vocabulary)|t5\.models\.\w+"
)
_HARMLESS_FUNCTIONS = {
    *("auto_train_steps", "flexible_ckpt_init_mapping", "get_variable_dtype", "get_vocabulary"),
    *("init_checkpoint_variable_mapping", "separate_vocabularies", "should_load_variable"),
    *("tpu_mesh_shape", "variable_filter_max_size"),
}
_DATASET_FUNCTION = re.compile(r"(?!decode_|score_)\w+_dataset(s|_fn)?")
# Where output goes, which machine is contacted, and which weights stand in for the model's.
_PLACES = (
    r"\w+\.(model_info_file|output_filename|scores_filename|export_path|checkpoint_paths)"
    r"|\w+\.(eval_summary_dir|eval_dir_suffix|decode_output_dir)"
    r"|meshrun/(coordinator_address|tpu|tpu_zone|gcp_project|report_to)"
)


def may_import(module: str) -> bool:
    """Whether a saved config may import this. To import a loaded module again runs nothing."""
    return module in sys.modules or bool(_DEFINING_MODULES.fullmatch(module))


def with_checked_imports(statements: Sequence[Assignment | Import]) -> list[Assignment | Import]:
    """Refuses a saved config's other imports, unless the user names them too, which trusts them.

    One that is not installed is skipped later, since a model can be used without its run's tasks.
    """
    imports = [statement for statement in statements if isinstance(statement, Import)]
    named = {one.module: one for one in imports if not one.origin.is_stored}
    unasked = {
        one.module: one.origin
        for one in imports
        if one.module not in named and not may_import(one.module) and _is_installed(one.module)
    }
    if unasked:
        flags = shlex.join(f"--module_import={module}" for module in unasked)
        raise UsageError(
            f"{next(iter(unasked.values()))}: this saved config imports "
            f"{console.listed(unasked, 20)}, which would run code. If you trust that, add {flags}."
        )
    return [named.get(one.module, one) if isinstance(one, Import) else one for one in statements]


def without_places(statements: Sequence[Assignment | Import]) -> list[Assignment | Import]:
    """Drops the bindings in which a saved config names an output or a machine."""
    return [
        one
        for one in statements
        if not (isinstance(one, Assignment) and one.origin.is_stored and matches(_PLACES, one.name))
    ]


def check_reference(name: str, origin: Origin, module: str, function: str, is_called: bool) -> None:
    """Refuses a saved binding of `name` to a library's function that reads or writes files."""
    names_data = name.endswith("dataset_fn") and _DATASET_FUNCTION.fullmatch(function)
    is_harmless = function in _HARMLESS_FUNCTIONS or (names_data and not is_called)
    if _MODULES_THAT_USE_FILES.fullmatch(module) and not is_harmless:
        raise UsageError(
            f"{origin}: this saved config binds {name} to @{function}, which reads or writes "
            "files. If you trust that, give the same binding with --gin_param."
        )


def _is_installed(module: str) -> bool:
    """Looks for the module, in the working folder too, without importing its packages."""
    top, *below = module.split(".")
    find = importlib.machinery.PathFinder.find_spec
    if top in sys.modules:
        spec = getattr(sys.modules[top], "__spec__", None)
    else:
        spec = importlib.util.find_spec(top) or find(top, [os.getcwd()])
    for name in below:
        spec = spec and find(name, list(spec.submodule_search_locations or ()))
    return spec is not None
