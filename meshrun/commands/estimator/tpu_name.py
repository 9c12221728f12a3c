"""Looks a TPU up by name as Mesh-TF will, so that a failure comes first and names its cause."""

import re

from meshrun.errors import MeshrunError, PlacementError, UsageError, summarize
from meshrun.io import console
from meshrun.libraries.compat import tf
from meshrun.settings import Settings

_LOG_IN = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a "
    "service account's key file."
)


def check(settings: Settings) -> None:
    name = str(settings.launch.tpu)
    if name == "local" or name.startswith("grpc://"):
        return
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            name, zone=settings.launch.tpu_zone, project=settings.launch.gcp_project
        )
    except OSError as error:  # It asks the metadata server for whichever of the two is missing.
        lacking = [f"--{n}" for n in ("tpu_zone", "gcp_project") if not settings[n]]
        raise UsageError(
            f"Cannot tell where the TPU {name} is, since this machine is no Google Cloud VM "
            f"({summarize(error)}). Give {' and '.join(lacking)}."
        ) from error
    try:
        workers = resolver.cluster_spec().job_tasks(resolver.get_job_name())
    except Exception as error:  # Four libraries raise here, each its own kinds.
        raise _lookup_error(name, error) from error
    console.say(f"TPU {name}: {console.listed(workers)}")


def _lookup_error(name: str, error: Exception) -> MeshrunError:
    """Returns the error to show for a failed look-up."""
    # Only the estimator engine's environment has these.
    from googleapiclient.errors import HttpError
    from oauth2client import client

    if state := re.search(r'is not yet ready; state: "(\w+)"', str(error)):
        return PlacementError(
            f"The TPU {name} is {state[1]}, not READY. Wait for it, start it or create it again."
        )
    # TensorFlow wraps whatever the request raised.
    cause = error.__context__ if isinstance(error, ValueError) and error.__context__ else error
    if isinstance(cause, client.ApplicationDefaultCredentialsError):
        is_absent = str(cause) == client.ADC_HELP_MSG
        problem = "none were found" if is_absent else summarize(cause).rstrip(".")
        return UsageError(f"Finding the TPU {name} needs Google credentials: {problem}. {_LOG_IN}")
    status = cause.resp.status if isinstance(cause, HttpError) else None
    reason = str(cause.reason if isinstance(cause, HttpError) else summarize(cause)).rstrip(".")
    if status == 404:
        return UsageError(
            f"The Cloud TPU API has no TPU {name} ({reason}). Check --tpu, --tpu_zone and "
            "--gcp_project. Google has retired TPU nodes; on a TPU VM, use the default engine."
        )
    if status == 401 or isinstance(cause, client.AccessTokenRefreshError):
        return UsageError(f"Google rejects the credentials for the TPU {name}: {reason}. {_LOG_IN}")
    if status == 403:
        return UsageError(
            f"Access to the TPU {name} is denied: {reason}. Check --gcp_project, that its Cloud "
            "TPU API is enabled, and that this account may view TPUs."
        )
    return MeshrunError(
        f"Cannot ask the Cloud TPU API for {name}: {reason}. Try again, or give its address as "
        "--tpu=grpc://HOST:8470."
    )
