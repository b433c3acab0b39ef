"""An exception in a background task must not propagate to the nursery that owns every VM."""

from unittest.mock import AsyncMock, Mock, patch

import pytest
import trio

from agentenv.concurrency import open_background_group
from agentenv.config import Config
from agentenv.fleet.service import FleetService
from agentenv.storage.layers.layer import Layer, write_layer
from agentenv.storage.layers.store import LayerStore, open_layer_store
from agentenv.templates.build_queue import BuildQueue
from agentenv.templates.models import BuildStatus

ERROR_MESSAGE = "injected failure"
MEMBERSHIP_LOOP_NAMES = ["run_lease_loop", "run_report_loop", "run_probe_loop"]


async def test_cache_eviction_continues_after_failure(autojump_clock, caplog):
    builder = Mock()
    builder.cache.evict_entries = AsyncMock(side_effect=[OSError(ERROR_MESSAGE), None])
    async with open_background_group() as nursery:
        BuildQueue(builder, Mock(), 1, nursery)
        await trio.sleep(150)
    assert builder.cache.evict_entries.await_count == 2
    assert ERROR_MESSAGE in caplog.text


async def test_build_finishes_if_its_failure_cannot_be_recorded(tmp_path, caplog):
    builder = Mock()
    builder.cache.store = LayerStore(tmp_path)
    catalog = AsyncMock()
    catalog.update_template.side_effect = KeyError(ERROR_MESSAGE)
    async with open_background_group() as nursery:
        _, job = await BuildQueue(builder, catalog, 1, nursery).create_job("name", (), Mock())
        job.cancel("the test cancelled the build")
        await job.finished.wait()
    assert job.build.status is BuildStatus.ERROR
    assert ERROR_MESSAGE in caplog.text


@pytest.mark.parametrize("failing_loop_name", MEMBERSHIP_LOOP_NAMES)
async def test_fleet_membership_loop_restarts_after_failure(autojump_clock, failing_loop_name):
    start_times = []

    async def raise_error():
        start_times.append(trio.current_time())
        raise OSError(ERROR_MESSAGE)

    async def return_immediately():
        pass

    fleet = AsyncMock(_config=Config())
    for loop_name in MEMBERSHIP_LOOP_NAMES:
        loop = raise_error if loop_name == failing_loop_name else return_immediately
        setattr(fleet.membership, loop_name, loop)
    async with open_background_group() as nursery:
        await nursery.start(FleetService.run, fleet, Mock(), ())
        await trio.sleep(1.5)
    assert start_times == [0, 1]


@pytest.mark.parametrize("method_name", ["delete", "ensure_checksums"])
async def test_store_tasks_continue_after_unexpected_exception(tmp_path, caplog, method_name):
    with patch.object(Layer, method_name, side_effect=RuntimeError(ERROR_MESSAGE)) as mock_method:
        async with open_layer_store(tmp_path) as store:
            for _ in range(2):
                references = store.reference_layers()
                layer = references.create_layer(".lsmt")
                write_layer(layer, 4096, [])
                if method_name == "ensure_checksums":  # Only a stored layer gets checksums.
                    store.reference_layers([layer.name], keep_open=False)
                references.close()
    assert mock_method.call_count == 2
    assert ERROR_MESSAGE in caplog.text
