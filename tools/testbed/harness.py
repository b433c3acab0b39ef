"""Runs real nodes for tests and benchmarks, each with a separate state directory."""

import ctypes
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx
from e2b import Sandbox

from agentenv import config
from agentenv.images import debian
from agentenv.state_directory import StateDirectory
from agentenv.storage.database.records import open_record_database
from agentenv.storage.formats.manifest import MIB, Snapshot
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import open_layer_store
from agentenv.templates.models import BASE_TEMPLATE_ID, get_template_table

REPOSITORY_ROOT = Path(__file__).parents[2]
CACHE_DIRECTORY = REPOSITORY_ROOT / ".cache"
AGENTENV_COMMAND = [sys.executable, "-m", "agentenv"]
EMULATED_BACKENDS = {"vmm_kind": "qemu", "disks_front_end": "fuse"}
PRODUCTION_BACKENDS = {"vmm_kind": "firecracker", "disks_front_end": "ublk"}
RESOLVER_ADDRESS = "198.51.100.53"
_CLONE_NEWNS = 0x20000
_CLONE_NEWNET = 0x40000000


def build_environment(state_path: Path, settings: Mapping[str, object] = {}) -> dict[str, str]:
    """Return this process's environment with its `AGENTENV_*` variables replaced.

    The new variables specify `state_path` and `settings`, whose keys are `SECTION_KEY` in
    lowercase, such as `pool_ready`.
    """
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("AGENTENV_")
    }
    for name, value in {"home": state_path, **settings}.items():
        environment[f"AGENTENV_{name.upper()}"] = str(value)
    return environment


def prepare_state_directory(settings: Mapping[str, object] = EMULATED_BACKENDS) -> Path:
    """Run `agentenv setup` in the cached state directory, and return its path for copying.

    The first call needs the network.
    """
    state_path = CACHE_DIRECTORY / "home"
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    # `flock` serializes tools that start at the same time.
    command = ["flock", str(CACHE_DIRECTORY), *AGENTENV_COMMAND, "setup"]
    environment = build_environment(state_path, settings)
    subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
    return state_path


def extract_debian_packages(suite: str, *packages: str) -> Path:
    """Return a cached /usr tree with `packages` and their dependencies, none of them installed.

    The first call needs the network.
    """
    usr_directory = CACHE_DIRECTORY / "-".join([suite, *packages])
    if not usr_directory.exists():
        merge_usr_script = (
            'for d in bin sbin lib lib64; do mkdir -p "$1/usr/$d"; ln -s usr/$d "$1"; done'
        )
        command = ["mmdebstrap", "--quiet", "--mode=root", "--variant=extract"]
        command += [f"--keyring={debian.KEYRING_PATH}", f"--include={','.join(packages)}"]
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as staging_directory:
            command += [f"--setup-hook={merge_usr_script}", suite, f"{staging_directory}/root"]
            subprocess.run(command, check=True, umask=0o022)
            if not usr_directory.exists():  # Another process may have extracted it meanwhile.
                Path(staging_directory, "root/usr").rename(usr_directory)
    return usr_directory


def isolate_network() -> None:
    """Move this thread and its future children to a network namespace with only loopback.

    In its new mount namespace, /etc/resolv.conf names the resolver of `tools.testbed.internet`, and
    /run/agentenv, where nodes publish their CA bundles, is a private tmpfs.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | _CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "cannot create a network namespace")
    script = f"""
        ip link set lo up; mount --make-rprivate /
        mkdir -p /run/agentenv; mount -t tmpfs public /run/agentenv; cd /run/agentenv
        echo nameserver {RESOLVER_ADDRESS} > resolv.conf; mount --bind resolv.conf /etc/resolv.conf
    """
    subprocess.run(["sh", "-ec", script], check=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


@contextmanager
def open_state_copy(state_path: Path) -> Iterator[Path]:
    """Yield a temporary copy of the state directory `state_path`. Its layers are hard links."""
    source = StateDirectory(state_path)
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY, prefix="home-") as temporary_directory:
        destination = StateDirectory(Path(temporary_directory))
        shutil.copytree(
            source.layers_directory, destination.layers_directory, copy_function=os.link
        )
        shutil.copy(source.database_path, destination.path)
        if source.bin_directory.exists():
            shutil.copytree(
                source.bin_directory,
                destination.bin_directory,
                symlinks=True,
                copy_function=os.link,
            )
        yield destination.path


async def extract_base_template(
    state_directory: StateDirectory, output_directory: Path, part_names: Iterable[str]
) -> Snapshot:
    """Write parts of the base template to files in `output_directory`, and return its snapshot.

    `part_names` are the file names, from "kernel", "initrd", "tools", "disk" and "memory".
    """
    async with (
        open_layer_store(state_directory.layers_directory) as store,
        open_record_database(state_directory.database_path, store) as database,
    ):
        template = get_template_table(database).load_records(BASE_TEMPLATE_ID)[0]
        snapshot = template.builds[-1].snapshot
        assert snapshot
        machine = snapshot.machine
        boot = machine.boot
        memory = snapshot.memory
        assert memory
        stacks_by_name = {
            "kernel": store.get_stack(
                [boot.kernel_layer], store.get_layer(boot.kernel_layer).file_size
            ),
            "initrd": store.get_stack(
                [boot.initrd_layer], store.get_layer(boot.initrd_layer).file_size
            ),
            "tools": store.get_stack([boot.tools_layer], boot.tools_size_mb * MIB),
            "disk": store.get_stack(snapshot.disk_layers, machine.disk_mb * MIB),
            "memory": store.get_stack(memory.layers, machine.memory_mb * MIB),
        }
        for name in part_names:
            _write_stack_to_file(stacks_by_name[name], output_directory / name)
    return snapshot


def _write_stack_to_file(stack: LayerStack, path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(stack.size)
        for start, end, *_ in stack.extents:
            data = memoryview(bytearray(end - start))
            stack.read(start, data)
            os.pwrite(file.fileno(), data, start)
        os.fsync(file)


def wait_until(condition: Callable[[], object], timeout_seconds: float = 30) -> None:
    """Poll until `condition()` is true. Raise `TimeoutError` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is still false after {timeout_seconds} s")
        time.sleep(0.01)


def start_guest_server(sandbox: Sandbox, bind_address: str = "0.0.0.0") -> None:
    """Start `guest_server.py` on port 8000 of `sandbox`, and wait until it listens."""
    sandbox.files.write(
        "server.py", (REPOSITORY_ROOT / "tools/testbed/guest_server.py").read_text()
    )
    handle = sandbox.commands.run(
        f"python3 -S server.py {bind_address}", background=True, timeout=0
    )
    assert (next(iter(handle))[0] or "").startswith("ready")
    handle.disconnect()


class NodeProcess:
    """An `agentenv serve` process. As a context manager, it starts and stops the node."""

    process: subprocess.Popen[bytes]
    http: httpx.Client
    """A client of the control plane, with the API key."""

    def __init__(
        self, state_path: Path, command: list[str] = AGENTENV_COMMAND, **settings: object
    ) -> None:
        self.state_directory = StateDirectory(state_path)
        self.log_path = state_path / "node.log"
        self.sdk_environment: dict[str, str] = {}
        """The variables that `agentenv env` prints, which configure the SDK for this node."""
        self._command = command
        self._environment = build_environment(state_path, {"api_listen": "127.0.0.1:0", **settings})
        pool_config = config.load_config(state_path / "config.toml", self._environment).pool
        self._expected_pool_sizes = {"ready": pool_config.ready, "spares": pool_config.spares}

    def update_settings(self, **settings: object) -> None:
        """Change the settings for the next start. A value of None removes the setting."""
        for name, value in settings.items():
            variable_name = f"AGENTENV_{name.upper()}"
            if value is None:
                self._environment.pop(variable_name, None)
            else:
                self._environment[variable_name] = str(value)

    def start(self) -> None:
        """Start the node and wait until it listens. Raise `RuntimeError` if it exits instead."""
        with self.log_path.open("a") as log_file:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *self._command, "serve"],
                env=self._environment,
                cwd=self.state_directory.path,
                stderr=log_file,
            )
        wait_until(
            lambda: self.state_directory.read_running_node_url() or self.process.poll() is not None,
            timeout_seconds=120,
        )
        if self.process.poll() is not None:
            raise RuntimeError(f"the node did not start:\n{self.log_path.read_text()}")
        export_script = subprocess.check_output(
            [*AGENTENV_COMMAND, "env"], env=self._environment, text=True
        )
        assignments = (token for token in shlex.split(export_script) if token != "export")
        self.sdk_environment = dict(assignment.split("=", 1) for assignment in assignments)
        url = self.state_directory.read_running_node_url() or ""
        ca_bundle_path = self.sdk_environment.get("SSL_CERT_FILE")
        # Record the assigned port, so that a restarted node has the same URL.
        host = self._environment["AGENTENV_API_LISTEN"].rpartition(":")[0]
        self._environment["AGENTENV_API_LISTEN"] = f"{host}:{httpx.URL(url).port}"
        self.http = httpx.Client(
            base_url=url,
            headers={"X-API-Key": self.sdk_environment["E2B_API_KEY"]},
            verify=ssl.create_default_context(cafile=ca_bundle_path) if ca_bundle_path else False,
            timeout=120,
        )

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> int:
        """Send `stop_signal`, wait for the node to exit, and return its exit code."""
        self.http.close()
        self.process.send_signal(stop_signal)
        try:
            return self.process.wait(120)
        finally:
            self.process.kill()

    def wait_for_pools(self) -> None:
        """Wait until the node's pools have their configured sizes."""
        wait_until(
            lambda: self.http.get("/health").json()["pool"] == self._expected_pool_sizes,
            timeout_seconds=120,
        )

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.stop()


@contextmanager
def open_node_process(
    prepared_state_path: Path, settings: Mapping[str, object]
) -> Iterator[NodeProcess]:
    """Run a node on a copy of `prepared_state_path`, configure the SDK, and fill its pools."""
    with (
        open_state_copy(prepared_state_path) as state_path,
        NodeProcess(state_path, AGENTENV_COMMAND, **settings) as node,
    ):
        os.environ.update(node.sdk_environment)
        node.wait_for_pools()
        yield node
