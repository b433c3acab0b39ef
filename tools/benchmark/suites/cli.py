"""The command line's startup time relative to bare Python, and its speed relative to the SDK.

Each command starts a new process, whereas the SDK calls run in the existing benchmark process.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from e2b import Sandbox

from tools.benchmark.sdk_operations import wait_for_idle
from tools.benchmark.suites.traffic import PAYLOAD_BYTES_BY_LABEL
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import harness
from tools.testbed.harness import NodeProcess

_MAX_STARTUP_MS = 200
_STARTUP_SAMPLE_COUNT = 10
_TRANSFER_ROUND_COUNT = 3
_PYTHON_STARTUP_METRIC = "python -c pass"
_COMPARED_OPERATIONS = [
    "exec",
    *(
        f"{direction} of {size_label}"
        for direction in ("upload", "download")
        for size_label in PAYLOAD_BYTES_BY_LABEL
    ),
]


def run_measurements(node: NodeProcess, timings: Timings) -> None:
    """Time `ls`, `exec`, `upload` and `download`, and the equivalent SDK calls."""

    def time_process(name: str, command: list[str]) -> None:
        with timings.time_operation(name):
            subprocess.run(
                command,
                env=environment,
                check=True,
                stdout=subprocess.DEVNULL,
                stdin=subprocess.DEVNULL,
            )

    def time_cli(name: str, arguments: list[str]) -> None:
        time_process(f"agentenv {name}", [*harness.AGENTENV_COMMAND, *arguments])

    with tempfile.TemporaryDirectory() as work_directory, Sandbox.create(timeout=3600) as sandbox:
        sandbox_id = sandbox.sandbox_id
        source_path = Path(work_directory, "file")
        copy_path = Path(work_directory, "copy")
        # An untimed run fills the bytecode cache, as `pip install` would.
        cache_variables = {"PYTHONPYCACHEPREFIX": work_directory, "PYTHONDONTWRITEBYTECODE": ""}
        environment = harness.build_environment(node.state_directory.path) | cache_variables
        subprocess.run(
            [*harness.AGENTENV_COMMAND, "ls", "-q"], env=environment, capture_output=True
        )
        sandbox.commands.run("true")
        wait_for_idle(node)
        for _ in range(_STARTUP_SAMPLE_COUNT):
            time_process(_PYTHON_STARTUP_METRIC, [sys.executable, "-c", "pass"])
            time_cli("ls", ["ls"])
            time_cli("exec", ["exec", sandbox_id, "echo", "ready"])
            with timings.time_operation("SDK's exec"):
                sandbox.commands.run("echo ready")
        for size_label, size_bytes in [*PAYLOAD_BYTES_BY_LABEL.items()] * _TRANSFER_ROUND_COUNT:
            data = os.urandom(size_bytes)
            source_path.write_bytes(data)
            with (
                timings.time_operation(f"SDK's upload of {size_label}"),
                source_path.open("rb") as source_file,
            ):
                sandbox.files.write("file", source_file)
            sandbox.files.remove("file")
            time_cli(f"upload of {size_label}", ["upload", sandbox_id, str(source_path)])
            with timings.time_operation(f"SDK's download of {size_label}"):
                copy_path.write_bytes(sandbox.files.read("file", format="bytes"))
            copy_path.unlink()
            time_cli(f"download of {size_label}", ["download", sandbox_id, "file", str(copy_path)])
            assert copy_path.read_bytes() == data
            sandbox.files.remove("file")


def evaluate_targets(timings: Timings) -> list[PerformanceTarget]:
    """Check the startup time, and report each command's duration relative to the SDK's."""
    return [
        PerformanceTarget(
            "agentenv ls, from start to exit, ms",
            timings.get_median("agentenv ls"),
            maximum=_MAX_STARTUP_MS,
        ),
        timings.evaluate_ratio("agentenv ls", _PYTHON_STARTUP_METRIC),
        *(
            timings.evaluate_ratio(f"agentenv {name}", f"SDK's {name}")
            for name in _COMPARED_OPERATIONS
        ),
    ]
