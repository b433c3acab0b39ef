"""The helpers for worker threads, task groups and resource tasks."""

import gc
import os
import threading
import time
import weakref
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
import trio.testing

from agentenv.concurrency import (
    ResourceTask,
    map_in_threads,
    open_background_group,
    open_task_group,
    restart_on_failure,
    run_in_thread,
    start_future,
)
from agentenv.linux.scheduling import lower_thread_priority


async def raise_error(error):
    raise error


def test_map_in_threads_uses_two_threads_and_preserves_order():
    barrier = threading.Barrier(2, timeout=30)

    def double_number(number):
        barrier.wait()
        return 2 * number

    assert map_in_threads(double_number, range(6)) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("caller_fails", [True, False])
def test_map_in_threads_raises_only_after_both_threads_finish(caller_fails):
    barrier = threading.Barrier(2, timeout=30)
    caller_thread_id = threading.get_ident()
    other_thread_finished = threading.Event()

    def process_item(_):
        barrier.wait()
        if (threading.get_ident() == caller_thread_id) == caller_fails:
            raise OSError("injected failure")
        time.sleep(0.05)
        other_thread_finished.set()

    with pytest.raises(OSError, match="injected failure"):
        map_in_threads(process_item, range(2))
    assert other_thread_finished.is_set()


async def test_run_in_thread_is_not_bounded_by_default_thread_limiter():
    thread_count = trio.to_thread.current_default_thread_limiter().total_tokens + 1
    barrier = threading.Barrier(thread_count, timeout=30)
    async with open_task_group() as nursery:
        for _ in range(thread_count):
            nursery.start_soon(run_in_thread, barrier.wait)


async def test_start_future_exception_does_not_interrupt_block():
    async with start_future(partial(raise_error, OSError("injected failure"))) as future:
        await trio.sleep(0.01)
        assert future.done()
    with pytest.raises(OSError, match="injected failure"):
        future.result()


async def test_start_future_logs_its_exception_if_block_also_raises(caplog):
    with pytest.raises(KeyError):
        async with start_future(partial(raise_error, OSError("from the task"))):
            await trio.testing.wait_all_tasks_blocked()
            raise KeyError
    assert "from the task" in caplog.text


async def test_task_group_raises_first_exception_and_logs_all_others(caplog):
    async def fail_in_nested_nursery():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(raise_error, OSError("expected type"))
            nursery.start_soon(raise_error, ValueError("unexpected type"))

    with pytest.raises(KeyError):
        async with open_task_group() as nursery:
            nursery.start_soon(fail_in_nested_nursery)
            raise KeyError
    records_by_level = {record.levelname: record for record in caplog.records}
    assert records_by_level["WARNING"].getMessage().endswith(": expected type")
    assert records_by_level["ERROR"].exc_info[1].args == ("unexpected type",)


async def test_task_group_raises_system_exit_in_preference_to_exception(caplog):
    with pytest.raises(SystemExit):
        async with open_task_group() as nursery:
            nursery.start_soon(raise_error, SystemExit())
            raise OSError("from the block")
    assert "from the block" in caplog.text


async def test_task_group_propagates_outer_cancellation(autojump_clock):
    with trio.move_on_after(1) as timeout_scope:
        async with open_task_group() as nursery:
            nursery.start_soon(trio.sleep_forever)
    assert timeout_scope.cancelled_caught


async def test_exception_from_task_group_block_is_not_in_reference_cycle():
    class InjectedError(Exception):
        pass

    gc.disable()
    try:
        try:
            async with open_background_group():
                raise InjectedError
        except InjectedError as error:
            error_reference = weakref.ref(error)
        await trio.testing.wait_all_tasks_blocked()
        assert error_reference() is None
    finally:
        gc.enable()


async def test_restart_on_failure_runs_function_until_it_returns(autojump_clock, caplog):
    pending_errors = [OSError("second"), KeyError("first")]

    async def fail_twice():
        if pending_errors:
            raise pending_errors.pop()

    await restart_on_failure(fail_twice)
    assert pending_errors == []
    assert trio.current_time() == 2
    assert len(caplog.records) == 2


def test_lower_thread_priority_restores_policy_and_nice_value():
    def get_policy_and_nice_value():
        return os.sched_getscheduler(0), os.nice(0)

    initial_policy, initial_nice_value = get_policy_and_nice_value()
    with lower_thread_priority():
        assert get_policy_and_nice_value() == (os.SCHED_BATCH, max(initial_nice_value, 10))
    assert get_policy_and_nice_value() == (initial_policy, initial_nice_value)


@pytest.mark.parametrize("is_released", [True, False])
async def test_resource_task_is_cancelled_unless_released(is_released):
    exited_normally = trio.Event()

    @asynccontextmanager
    async def open_resource():
        yield
        await trio.lowlevel.checkpoint()
        exited_normally.set()

    async with trio.open_nursery() as nursery:
        resource_task = await ResourceTask.enter_context(nursery, open_resource())
        if is_released:
            resource_task.release()
        nursery.cancel_scope.cancel()
    assert exited_normally.is_set() == is_released
