"""Collected only when named, as tests/io/test_buckets.py does, inside a network namespace."""

import contextlib
import uuid

import bucket_servers
import pytest


@pytest.fixture(scope="session")
def gateways():
    if not bucket_servers.has_only_loopback():
        pytest.skip("tests/io/test_buckets.py runs these, in a network namespace")
    bucket_servers.bring_loopback_up()
    with contextlib.ExitStack() as stack:
        yield {kind: stack.enter_context(bucket_servers.serving(kind)) for kind in ("gs", "s3")}


@pytest.fixture(params=["gs", "s3"])
def gateway(request, gateways):
    chosen = gateways[request.param]
    chosen.reset()
    yield chosen
    chosen.reset()


@pytest.fixture
def folder(gateway):
    return f"{gateway.root}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def no_waiting(monkeypatch):
    """Requests are tried as often as ever, but at once."""
    import asyncio

    from meshrun.io import buckets, storage

    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _, *result: sleep(0, *result))
    monkeypatch.setattr(buckets, "SECONDS_BETWEEN_WRITES", 0.0)
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0.0, 0.0))
