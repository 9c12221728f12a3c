"""The processes of a run on several hosts. With one host, everything here is trivial.

jax is imported where it is used, since the command line needs this module before it needs jax.
"""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from meshrun.cluster import sigterm, slurm
from meshrun.errors import MeshrunError, UsageError, summarize

Value = TypeVar("Value")
HEARTBEAT_SECONDS = 45  # How long a host may be silent before the others give up.
# How Gloo, NCCL and jax's coordination service say that a peer has gone.
_LOST_CONTACT = re.compile(
    r"gloo.*(connection (closed|reset|refused)|broken pipe|timed out|timeout)"
    r"|nccl.*(remote process exited|connection (closed|reset|refused))"
    r"|coordination ?service|heartbeat",
    re.IGNORECASE | re.DOTALL,
)
_index, _count = 0, 1
_gather_elsewhere: Callable[[Any], list[Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Share:
    """This host's part of the data."""

    index: int = 0
    count: int = 1


def share() -> Share:
    return Share(_index, _count)


def is_first() -> bool:
    """Whether this is the host that prints and writes."""
    return _index == 0


def cluster_arguments(
    address: str | None,
    count: int | None,
    index: int | None,
    environment: Mapping[str, str],
    tpu_chips: int,
    gpus: int,
) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a single host.

    jax's own detection would ask a cloud metadata server even on a laptop.
    """
    if (address, count, index) != (None, None, None):
        if not (address and count and index is not None and index < count):
            raise UsageError(
                "Give all of --coordinator_address=HOST:PORT, --num_processes=N and "
                "--process_id, which counts from 0 to N - 1."
            )
        explicit = {"coordinator_address": address, "num_processes": count, "process_id": index}
        return explicit | {"cluster_detection_method": "deactivate"} if count > 1 else None
    if slurm.has_several_tasks(environment):
        if not gpus or environment.get("JAX_LOCAL_DEVICE_IDS"):
            return {"cluster_detection_method": "slurm"}
        own = slurm.gpus_of_task(environment, gpus)
        return {"cluster_detection_method": "slurm", "local_device_ids": own}
    if tpu_chips and "TPU_WORKER_HOSTNAMES" in environment:
        return {} if "," in environment["TPU_WORKER_HOSTNAMES"] else None
    return {} if tpu_chips and "TPU_SKIP_MDS_QUERY" not in environment else None


def join(
    address: str | None, count: int | None, index: int | None, tpu_chips: int, gpus: int
) -> None:
    """Connects to the other hosts, if there are any. Call it before XLA's runtime starts."""
    import jax

    arguments = cluster_arguments(address, count, index, os.environ, tpu_chips, gpus)
    if arguments is not None and not jax.distributed.is_initialized():
        try:
            with sigterm.kept_from_jax():
                jax.distributed.initialize(**arguments, heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
        except (RuntimeError, ValueError) as error:
            if arguments or "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
                raise MeshrunError(
                    f"Cannot join the other hosts: {summarize(error)}. Start the command on each."
                ) from error
            # A TPU that no cluster describes is a single host.


def note_runtime_started() -> None:
    global _index, _count
    import jax

    _index, _count = jax.process_index(), jax.process_count()


def is_lost_contact(error: BaseException) -> bool:
    """Whether the error's cause is another host or the network, and not this process."""
    return isinstance(error, RuntimeError | ValueError) and bool(_LOST_CONTACT.search(str(error)))


def act_for(host: Share, gather_there: Callable[[Any], list[Any]]) -> None:
    """Makes a child process act as `host`, and reach the other hosts through its parent."""
    global _index, _count, _gather_elsewhere
    _index, _count = host.index, host.count
    _gather_elsewhere = gather_there


def gather(value: Value) -> list[Value]:
    """Returns every host's value, which must be JSON. All hosts call it at the same point."""
    if _count == 1:
        return [value]
    if _gather_elsewhere:
        return _gather_elsewhere(value)
    import numpy as np
    from jax.experimental import multihost_utils

    content = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(content))).max())
    padded = content.ljust(1 << longest.bit_length())  # Few sizes, since each is compiled.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def from_first(value: Value) -> Value:
    """Returns the first host's value on every host."""
    gathered: list[Any] = gather(value if is_first() else None)
    return value if is_first() else gathered[0]
