"""A large image's first start over a slow link, relative to skopeo and umoci; build durations."""

import os
import random
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from e2b import Sandbox, Template

from agentenv.linux.namespaces import enter_network_namespace
from agentenv.storage.formats.manifest import MIB
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import harness, images
from tools.testbed.harness import NodeProcess
from tools.testbed.internet import WEB_ADDRESS, SimulatedInternet

RATE_LIMIT_QDISC = "tbf rate 200mbit burst 256kb latency 100ms"
UNPACK_METRIC = "skopeo, umoci"
LOCAL_START_METRIC = "first command, local layers"
LAZY_START_METRIC = "first command, lazy"
CONVERTED_START_METRIC = "first command, converted"
FETCHED_PERCENT_METRIC = "percent of a lazy image fetched"
SECOND_IMAGE_FETCH_METRIC = "a second image's fetch, in its own layers"
REBUILD_METRIC = "an unchanged rebuild"

_LAYER_COUNT = 4
_LAYER_MB = 320
_EXTRA_LAYER_BYTES = 8 * MIB


def _generate_layer_tar(layer_index: int) -> bytes:
    """Return a tar archive of files of many sizes, which gzip shrinks by about a fifth."""
    rng = random.Random(layer_index)
    files: dict[str, bytes] = {}
    total_bytes = 0
    while total_bytes < _LAYER_MB * MIB:
        random_byte_count = int(2 ** rng.uniform(9, 21))
        data = rng.randbytes(random_byte_count) + bytes(random_byte_count // 4)
        files[f"opt/{layer_index}/{len(files) % 50}/{len(files)}"] = data
        total_bytes += len(data)
    return images.build_tar(files)


def _read_received_bytes() -> int:
    rows = (line.split() for line in Path("/proc/thread-self/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == "uplink:")


def _cold_start_and_run_command(node: NodeProcess, image: str, **fields: int) -> None:
    response = node.http.post("/sandboxes-cold", json={"image": image, **fields}, timeout=600)
    sandbox = Sandbox.connect(response.raise_for_status().json()["sandboxID"])
    assert sandbox.commands.run("cat /etc/debian_version").stdout
    sandbox.kill()


def _measure_stored_bytes(node: NodeProcess) -> int:
    return sum(
        path.stat().st_blocks * 512 for path in node.state_directory.layers_directory.iterdir()
    )


def _fetch_image_size_mb(registry: images.RegistryServer, name: str) -> float:
    return float(sum(blob["size"] for blob in registry.fetch_layer_descriptors(name))) / 1e6


def _download_and_unpack_image(image: str, work_directory: str) -> None:
    copy_command = "skopeo copy --quiet --insecure-policy --src-tls-verify=false".split()
    copy_command += [f"docker://{image}", "oci:layout:latest"]
    unpack_command = "umoci --log=error unpack --image layout:latest tree".split()
    subprocess.run(copy_command, cwd=work_directory, check=True)
    subprocess.run(unpack_command, cwd=work_directory, check=True)


def _configure_qdisc(internet: SimulatedInternet, tc_arguments: str) -> None:
    with enter_network_namespace(internet.namespace_fd):
        subprocess.run(f"tc qdisc {tc_arguments}".split(), check=True)


def _measure_converted_starts(node: NodeProcess, image: str, timings: Timings) -> None:
    with timings.time_operation(CONVERTED_START_METRIC):
        _cold_start_and_run_command(node, image)
    for disk_mb in 4096, 5120, 6144:  # Each new disk size requires another boot.
        with timings.time_operation(LOCAL_START_METRIC):
            _cold_start_and_run_command(node, image, diskSizeMB=disk_mb)
    with timings.time_operation("first command, again"):
        _cold_start_and_run_command(node, image)


def _measure_derived_image(node: NodeProcess, image: str, timings: Timings) -> None:
    """Measure the cost of `image`, of which the node already has every layer but the last."""
    initial_received_bytes = _read_received_bytes()
    initial_stored_bytes = _measure_stored_bytes(node)
    with timings.time_operation("first command, second image"):
        _cold_start_and_run_command(node, image)
    received_bytes = _read_received_bytes() - initial_received_bytes
    timings.metrics[SECOND_IMAGE_FETCH_METRIC] = received_bytes / _EXTRA_LAYER_BYTES
    stored_bytes = _measure_stored_bytes(node) - initial_stored_bytes
    timings.metrics["MB stored for the second image"] = stored_bytes / 1e6


def _measure_builds(image: str, timings: Timings) -> None:
    template = Template().from_image(image).set_workdir("/app").run_cmd("echo built > file")
    for label in "a build of two steps", *[REBUILD_METRIC] * 5:
        with timings.time_operation(label):
            Template.build(template, "large")
    for _ in range(10):
        with timings.time_operation("create from a built template"):
            sandbox = Sandbox.create("large")
        sandbox.kill()


def run_measurements(
    prepared_state_path: Path,
    settings: Mapping[str, object],
    internet: SimulatedInternet,
    timings: Timings,
) -> None:
    """Serve a generated image from a rate-limited registry, and time each way of starting it."""
    with ExitStack() as stack:
        with enter_network_namespace(internet.namespace_fd):
            registry = stack.enter_context(images.open_registry(WEB_ADDRESS))
        settings = {**settings, "images_insecure": registry.address}
        layers = [
            images.build_debian_rootfs_tar().read_bytes(),
            *map(_generate_layer_tar, range(_LAYER_COUNT)),
        ]
        tar_image = registry.push_image("plain", layers)
        extra_layer = images.build_tar({"extra": os.urandom(_EXTRA_LAYER_BYTES)})
        derived_image = registry.push_image("second", [*layers, extra_layer])
        lazy_image = f"{registry.address}/lazy"
        timings.metrics["MB in the image, unpacked"] = sum(map(len, layers)) / 1e6
        timings.metrics["MB in the image, as gzip"] = _fetch_image_size_mb(registry, "plain")
        del layers

        _configure_qdisc(internet, f"add dev internet root {RATE_LIMIT_QDISC}")
        with (
            tempfile.TemporaryDirectory(dir=harness.CACHE_DIRECTORY) as work_directory,
            timings.time_operation(UNPACK_METRIC),
        ):
            _download_and_unpack_image(tar_image, work_directory)
        with harness.open_node_process(prepared_state_path, settings) as node:
            _measure_converted_starts(node, tar_image, timings)
            _measure_derived_image(node, derived_image, timings)
            _measure_builds(tar_image, timings)
            with timings.time_operation("push"):
                response = node.http.post(
                    "/templates/large/push", json={"image": lazy_image}, timeout=600
                )
            assert "digest" in response.text, response.text
        fetched_percentages = []
        for _ in range(3):
            with harness.open_node_process(prepared_state_path, settings) as node:
                initial_received_bytes = _read_received_bytes()
                with timings.time_operation(LAZY_START_METRIC):
                    _cold_start_and_run_command(node, lazy_image)
                received_mb = (_read_received_bytes() - initial_received_bytes) / 1e6
                fetched_percentages.append(
                    100 * received_mb / _fetch_image_size_mb(registry, "lazy")
                )
        timings.metrics[FETCHED_PERCENT_METRIC] = max(fetched_percentages)
        _configure_qdisc(internet, "delete dev internet root")


def evaluate_targets(timings: Timings) -> list[PerformanceTarget]:
    """Check the speedup and download size of lazy loading, layer reuse, and cached rebuilds."""
    baseline_ms = timings.get_median(UNPACK_METRIC) + timings.get_median(LOCAL_START_METRIC)
    return [
        PerformanceTarget(
            f"skopeo, umoci and a boot / {LAZY_START_METRIC}",
            baseline_ms / timings.get_median(LAZY_START_METRIC),
            minimum=5,
        ),
        PerformanceTarget(
            FETCHED_PERCENT_METRIC, timings.metrics[FETCHED_PERCENT_METRIC], maximum=10
        ),
        PerformanceTarget(
            SECOND_IMAGE_FETCH_METRIC, timings.metrics[SECOND_IMAGE_FETCH_METRIC], maximum=1.1
        ),
        PerformanceTarget(
            f"seconds for {REBUILD_METRIC}", timings.get_median(REBUILD_METRIC) / 1000, maximum=1
        ),
    ]
