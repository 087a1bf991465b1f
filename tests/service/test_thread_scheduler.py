import asyncio
import gc
import threading

import pytest

from opserve_service.thread_scheduler import ThreadScheduler, Workload, yield_time_slice


async def wait_for_event(event):
    assert await asyncio.to_thread(event.wait, 20)


def loop_until(event):
    while not event.wait(0.001):
        yield_time_slice()


@pytest.mark.parametrize("group", [("b", Workload.PLANNING), ("a", Workload.CONVERSION)])
def test_blocked_tasks_do_not_delay_another_group(group):
    async def run_tasks():
        scheduler, stop = ThreadScheduler(), threading.Event()
        blocked = asyncio.gather(
            *[scheduler.run_task("a", Workload.PLANNING, lambda: stop.wait(20)) for _ in range(50)]
        )
        await asyncio.sleep(0)
        assert await scheduler.run_task(*group, lambda: 7) == 7
        stop.set()
        assert all(await blocked)

    asyncio.run(run_tasks())


def test_long_tasks_share_the_run_queue_and_stop_when_canceled():
    async def run_tasks():
        scheduler, thresholds = ThreadScheduler(), gc.get_threshold()
        started, stopped = ([threading.Event() for _ in range(5)] for _ in range(2))

        def run_forever(index):
            started[index].set()
            try:
                loop_until(threading.Event())
            finally:
                stopped[index].set()

        tasks = [
            asyncio.create_task(
                scheduler.run_task("a", Workload.PLANNING, lambda i=index: run_forever(i))
            )
            for index in range(5)
        ]
        await wait_for_event(started[-1])
        assert gc.get_threshold()[2] > thresholds[2]
        for task in tasks:
            task.cancel()
        for event in stopped:
            await wait_for_event(event)
        async with asyncio.timeout(20):
            while gc.get_threshold() != thresholds:
                await asyncio.sleep(0.01)

    asyncio.run(run_tasks())


def test_a_task_that_overruns_its_slice_does_not_block_another_owner():
    async def run_tasks():
        scheduler, is_blocked, stop = ThreadScheduler(), threading.Event(), threading.Event()

        def use_two_slices():
            threading.Event().wait(0.02)
            yield_time_slice()

        def block_in_slice():
            use_two_slices()
            is_blocked.set()
            return stop.wait(20)

        blocked = asyncio.create_task(scheduler.run_task("a", Workload.PLANNING, block_in_slice))
        await wait_for_event(is_blocked)
        await scheduler.run_task("b", Workload.PLANNING, use_two_slices)
        stop.set()
        assert await blocked

    asyncio.run(run_tasks())
