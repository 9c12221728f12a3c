"""Packs examples so that a row's inputs and targets both end full.

A row begins with the example that has waited longest. Each next one is taken from a small pool, so
that the room left is nearest to a whole number of average examples, and at last to none. Numpy is
slow at small steps, so many independent lanes of examples are packed side by side.
"""

import numpy as np

LANE_EXAMPLES = 1024
_POOL = 64
# In average examples of room, for each turnover of the pool. Awkward sizes would pile up without.
_WAITING_BONUS = 0.2


def tight_fit(sizes: np.ndarray, limits: list[int]) -> list[np.ndarray]:
    """Returns each row's examples, as indices into `sizes`, which is [examples, features]."""
    count = len(sizes)
    lanes = max(1, count // LANE_EXAMPLES)
    queues = np.pad(sizes, [(0, -count % lanes), (0, 0)]).reshape(lanes, -1, sizes.shape[1])
    order, begins_row = _pack_lanes(queues, np.tile(limits, (lanes, 1)))
    examples = (order + np.arange(lanes)[:, None] * order.shape[1]).ravel()
    is_real = examples < count
    row_of = np.cumsum(begins_row)[is_real]
    return np.split(examples[is_real], np.flatnonzero(np.diff(row_of)) + 1)


def rows_needed(sizes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns how many rows one lane of examples takes, for each candidate for the limits."""
    queues = np.broadcast_to(sizes, (len(candidates), *sizes.shape))
    return np.asarray(_pack_lanes(queues, candidates)[1].sum(axis=1))


def _pack_lanes(queues: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the order in which each lane's examples are placed, and which of them begin a row.

    `queues` is [lanes, examples, features], and `limits` is [lanes, features]. A resumed run must
    find the same rows on any machine, so this uses only arithmetic that IEEE 754 defines exactly.
    """
    lanes, count, features = queues.shape
    mean = (queues.sum(axis=(0, 1)) / (lanes * count)).astype(np.float32)[:, None, None]
    bonus = np.float32(_WAITING_BONUS / _POOL) * mean.sum()
    # Past a lane's end come examples that fit nowhere.
    sizes = np.full((features, lanes, count + _POOL), limits.max() + 1, np.float32)
    sizes[..., :count] = queues.transpose(2, 0, 1)
    pool = sizes[..., :_POOL].copy()
    arrivals = np.tile(np.arange(_POOL, dtype=np.float32), (lanes, 1))
    room, lane = np.zeros((features, lanes, 1), np.float32), np.arange(lanes)
    order, begins_row = np.empty((lanes, count), np.int64), np.empty((lanes, count), bool)
    for turn in range(count):
        left = room - pool
        more = (left / mean).min(axis=0)  # Average examples that would still fit.
        whole = np.rint(more)
        misfit = np.abs(left - whole * mean).sum(axis=0) / np.maximum(whole, 1)
        best = np.where(more >= 0, misfit + bonus * arrivals, np.inf).argmin(axis=1)
        is_full = begins_row[:, turn] = more[lane, best] < 0
        slot = np.where(is_full, arrivals.argmin(axis=1), best)
        room[..., 0] = np.where(is_full, limits.T, room[..., 0]) - pool[:, lane, slot]
        order[:, turn] = arrivals[lane, slot]
        pool[:, lane, slot], arrivals[lane, slot] = sizes[..., _POOL + turn], _POOL + turn
    return order, begins_row
