"""One trainer owns a folder in a bucket."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import bind, refuse, run, tiny

from meshrun.checkpoints import lease, stores
from meshrun.errors import UsageError
from meshrun.io import storage
from meshrun.runtime.xla.programs import TrainStep
from meshrun.telemetry import metrics


@pytest.fixture(autouse=True)
def quick_beats(no_waiting, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)


@pytest.mark.parametrize("after_a_death", [False, True])
def test_of_simultaneous_starters_one_wins(after_a_death, folder, monkeypatch):
    if after_a_death:
        lease.Lease(folder)
    create, all_have_looked = storage.create, threading.Barrier(4, timeout=60)

    def together(*arguments):
        all_have_looked.wait()
        return create(*arguments)

    monkeypatch.setattr(storage, "create", together)
    with ThreadPoolExecutor(4) as pool:
        errors = [f.exception() for f in [pool.submit(lease.Lease, folder) for _ in range(4)]]
    assert errors.count(None) == 1
    assert all(isinstance(error, UsageError) for error in errors if error)


def test_a_live_owner_refuses_a_second_trainer(folder, monkeypatch):
    owner = lease.Lease(folder)
    monkeypatch.setattr(lease.time, "sleep", lambda _: owner.renew() if _ else None)
    assert f"Another run ({lease.this_process()}) is training" in refuse(*tiny(folder), "--steps=1")
    owner.check(True)


def test_an_owner_that_wakes_cannot_undo_a_takeover(folder):
    sleeper, successor = lease.Lease(folder), lease.Lease(folder)
    storage.write(sleeper._path(1), sleeper._content())  # A beat that was already under way.
    for action in (sleeper.renew, sleeper.release):
        with pytest.raises(lease.TakenOverError):
            action()
    successor.renew()


def test_a_trainer_that_is_taken_over_writes_nothing_more(gateway, folder, monkeypatch):
    call, seen = TrainStep.__call__, []
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)

    def taken_over_in_step_2(step, state, batch, done, seed):
        if done == 1:
            storage.write(f"{folder}/{lease.FOLDER}/2", '["a rival", "", ""]')
            seen.append(len(gateway.requests))
        return call(step, state, batch, done, seed)

    monkeypatch.setattr(TrainStep, "__call__", taken_over_in_step_2)
    result = run(*tiny(folder), "--steps=9", *bind("run.save_checkpoints_steps = 3"))
    assert result.code == 1 and "Another run (a rival) has taken over" in result.err
    assert not [r for r in gateway.requests[seen[0] :] if r.method not in ("GET", "HEAD")]
    assert stores.steps_in(folder) == metrics.read(folder) == []
