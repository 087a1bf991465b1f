"""Ray's `ActorUnavailableError`, injected by a stub of Ray's handle."""

import asyncio
import contextlib
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from opserve_core.errors import NotFoundError
from opserve_service.memory.arena import Arena
from opserve_service.workers.base import DeviceStatus
from opserve_service.workers.messages import JobResult

ray = pytest.importorskip("ray")

from opserve_service.cluster.actor import NodeUnavailableError, Payload, _fetch_payload  # noqa: E402
from opserve_service.cluster.actor_handle import ActorHandle  # noqa: E402
from opserve_service.cluster.pool import ActorPool  # noqa: E402

UNAVAILABLE = ray.exceptions.ActorUnavailableError("the connection was reset", None)
PLAN = SimpleNamespace(key=0, data=b"", single_thread_seconds=0.0)
CONTENT = b"12345678"
MEMORY = Arena(1 << 20, ["ann"]).accounts["ann"]


class StubActor:
    """Responds like a `WorkerActor`, after each method has raised its entries of `errors`."""

    def __init__(self):
        self.errors, self.freed_keys, self.is_killed = defaultdict(list), [], False
        self._methods = {
            "get_state": lambda: (True, 0, 0),
            "run_task": lambda _: ([], JobResult(0)),
            "export_block": lambda _: np.frombuffer(CONTENT, np.uint8),
            "free_blocks": self.freed_keys.extend,
        }

    def __getattr__(self, name):
        def call_method(*arguments):
            future = asyncio.get_running_loop().create_future()
            if self.errors[name]:
                future.set_exception(self.errors[name].pop(0))
            else:
                future.set_result(self._methods[name](*arguments))
            return SimpleNamespace(future=lambda: future)

        return SimpleNamespace(remote=call_method)


@pytest.fixture
def actor(monkeypatch):
    monkeypatch.setattr(ray, "kill", lambda actor: setattr(actor, "is_killed", True))
    return StubActor()


@contextlib.asynccontextmanager
async def keep_output(actor):
    """Poll `actor`, and yield its handle and a list with one output that it keeps."""
    handle = ActorHandle(actor, DeviceStatus("cpu", "", 1, 1 << 20, True))
    pool = ActorPool("cpu", lambda: [handle] if handle.is_alive else [], 1 << 20)
    poll_task = asyncio.create_task(handle.poll_status(lambda _: None))
    async with asyncio.timeout(20):
        outputs, _ = await pool.run_program(PLAN, [], [len(CONTENT)], MEMORY.allocate([0]), "ann")
        yield handle, outputs
    poll_task.cancel()


@pytest.mark.parametrize("method", ["get_state", "run_task", "export_block", "free_blocks"])
def test_an_unavailable_actor_retains_its_tensors_and_frees_them_later(actor, method):
    async def use_and_free_output():
        async with keep_output(actor) as (handle, outputs):
            assert (await handle.fetch_block(outputs[0], MEMORY)).bytes == CONTENT
            key = outputs.pop().key
            while not (key in actor.freed_keys and handle.status.ready):
                await asyncio.sleep(0.01)

    actor.errors[method] = [UNAVAILABLE]
    asyncio.run(use_and_free_output())
    assert not actor.errors[method]
    assert not actor.is_killed


def test_a_death_is_detected_after_the_actor_was_unavailable(actor):
    async def fetch_output():
        async with keep_output(actor) as (handle, outputs):
            with pytest.raises(NotFoundError, match="it was lost"):
                await handle.fetch_block(outputs[0], MEMORY)

    actor.errors["export_block"] = [UNAVAILABLE, ray.exceptions.ActorDiedError()]
    asyncio.run(fetch_output())
    assert actor.is_killed


def test_an_input_on_an_unavailable_node_is_not_reported_as_lost():
    async def export_block():
        raise UNAVAILABLE

    with pytest.raises(NodeUnavailableError):
        asyncio.run(_fetch_payload(Payload(0, export_block())))
