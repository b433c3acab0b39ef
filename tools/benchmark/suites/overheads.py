"""The node's overhead in running a command and in reading layers.

The baselines are a request to a minimal Quart server, and reads of a flat file.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
import trio
from attrs import frozen
from e2b import Sandbox

from agentenv.storage.block import fuse
from agentenv.storage.block.disk import WritableDisk
from agentenv.storage.block.export import PlaceholderDevice
from agentenv.storage.formats.manifest import MIB
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.store import LayerStore
from tools.benchmark.sdk_operations import wait_for_idle
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import harness, process_stats
from tools.testbed.harness import NodeProcess

COMMAND_CPU_METRIC = "node's CPU for a command"
QUART_CPU_METRIC = "CPU for a bare Quart request"
_READ_PATTERNS = "sequential", "random"
_DISK_SIZE_BYTES = 256 * MIB
_LAYER_COUNT = 8
_STRIPE_BYTES = 256 << 10

_QUART_SERVER_SCRIPT = """
import sys, hypercorn.config, hypercorn.trio, quart, quart_trio, trio
app, config = quart_trio.QuartTrio("bare"), hypercorn.config.Config()
@app.post("/")
async def echo_request():
    return await quart.request.get_json()
config.bind, config.errorlog = [f"fd://{sys.argv[1]}"], None
trio.run(hypercorn.trio.serve, app, config)
"""
# This prints the duration in ms of each of `_READ_PATTERNS`.
_READ_BENCHMARK_SCRIPT = """
import os, random, sys, time
fd, size = os.open(sys.argv[1], os.O_RDONLY), int(sys.argv[2])
random_offsets = random.Random(0).sample(range(0, size, 4096), 10_000)
for length, offsets in (1 << 20, range(0, size, 1 << 20)), (4096, random_offsets):
    buffer = bytearray(length)
    start_time = time.perf_counter()
    for offset in offsets:
        os.preadv(fd, [buffer], offset)
    print(1000 * (time.perf_counter() - start_time))
"""


def _measure_request_cpu(node: NodeProcess, timings: Timings) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener, Sandbox.create() as sandbox:
        command = [sys.executable, "-c", _QUART_SERVER_SCRIPT, str(listener.fileno())]
        host, port = listener.getsockname()
        url = f"http://{host}:{port}/"
        with (
            subprocess.Popen(command, pass_fds=[listener.fileno()]) as quart_process,
            httpx.Client() as client,
        ):
            try:
                client.post(url, json={})
                wait_for_idle(node)
                # Alternate between the servers, so that both run with equally cold CPU caches.
                for _ in range(200):
                    node_start_ms = process_stats.read_cpu_ms(node.process.pid)
                    quart_start_ms = process_stats.read_cpu_ms(quart_process.pid)
                    sandbox.commands.run("echo ready")
                    client.post(url, json={"command": "echo ready"})
                    node_cpu_ms = process_stats.read_cpu_ms(node.process.pid) - node_start_ms
                    quart_cpu_ms = process_stats.read_cpu_ms(quart_process.pid) - quart_start_ms
                    timings.samples_ms[COMMAND_CPU_METRIC].append(node_cpu_ms)
                    timings.samples_ms[QUART_CPU_METRIC].append(quart_cpu_ms)
            finally:
                quart_process.kill()


@frozen
class _FlatFileDevice(PlaceholderDevice):
    """A read-only device whose contents are those of the file `fd`."""

    fd: int

    def read(self, offset: int, buffer: memoryview) -> None:  # type: ignore[override]
        os.preadv(self.fd, [buffer], offset)


async def _measure_layer_reads(directory: Path, timings: Timings) -> None:
    store = LayerStore(directory)
    references = store.reference_layers()
    data = os.urandom(MIB)
    flat_layer = references.create_layer(".flat")
    batches = (WriteBatch.from_bytes(offset, data) for offset in range(0, _DISK_SIZE_BYTES, MIB))
    write_layer(flat_layer, _DISK_SIZE_BYTES, batches)
    layers = [references.create_layer(".lsmt") for _ in range(_LAYER_COUNT)]
    for index, layer in enumerate(layers):  # Consecutive stripes are in different layers.
        offsets = range(index * _STRIPE_BYTES, _DISK_SIZE_BYTES, _LAYER_COUNT * _STRIPE_BYTES)
        batches = (WriteBatch.from_bytes(offset, data[:_STRIPE_BYTES]) for offset in offsets)
        write_layer(layer, _DISK_SIZE_BYTES, batches)
    stack = store.get_stack([layer.name for layer in layers], _DISK_SIZE_BYTES)
    device_by_label: dict[str, Any] = {
        "flat file": _FlatFileDevice(_DISK_SIZE_BYTES, flat_layer.fd),
        "layers": WritableDisk(store, stack, references),
    }
    for _ in range(7):
        for label, device in device_by_label.items():
            async with fuse.serve_device(device) as export:
                command = [sys.executable, "-c", _READ_BENCHMARK_SCRIPT]
                command += [export.shared_file.path, str(_DISK_SIZE_BYTES)]
                result = await trio.run_process(command, capture_stdout=True)
            for pattern, duration_ms in zip(_READ_PATTERNS, result.stdout.split(), strict=True):
                timings.samples_ms[f"FUSE, {label}, {pattern}"].append(float(duration_ms))


def run_measurements(node: NodeProcess, timings: Timings) -> None:
    """Measure the CPU time of a command, and reads of a layer stack through FUSE."""
    _measure_request_cpu(node, timings)
    with tempfile.TemporaryDirectory(dir=harness.CACHE_DIRECTORY) as directory:
        trio.run(_measure_layer_reads, Path(directory), timings)


def evaluate_targets(timings: Timings) -> list[PerformanceTarget]:
    """Check each overhead against its baseline."""
    return [
        timings.evaluate_ratio(COMMAND_CPU_METRIC, QUART_CPU_METRIC, max_ratio=3),
        *(
            timings.evaluate_speedup(
                f"FUSE, layers, {pattern}", f"FUSE, flat file, {pattern}", min_speedup=0.7
            )
            for pattern in _READ_PATTERNS
        ),
    ]
