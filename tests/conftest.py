"""Command-line options, test selection, and fixtures that start real nodes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import warnings
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxException
from hypothesis import settings

from agentenv.backends import open_backends
from agentenv.cli.client.template_builds import GUEST_PIP_OPTIONS
from agentenv.cli.ui import console
from agentenv.config import load_config
from agentenv.node import open_core
from agentenv.state_directory import StateDirectory
from agentenv.templates.models import BASE_TEMPLATE_ID, get_template_table
from tests.service import systemd_container
from tools.testbed import cluster, harness, images, kvm_host, leaks, process_stats
from tools.testbed.internet import open_simulated_internet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A background job starts with SIGINT ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

ASYNCIO_GUARD_COMMAND = [sys.executable, str(Path(__file__).with_name("asyncio_guard.py"))]
POOL_SETTINGS = {"pool_ready": 1, "pool_spares": 2, "pool_follow_seconds": 0}
RELEASED_COMMIT = "7c04718"
NETWORK_FIXTURE_NAMES = """
    firecracker_binaries production_run wheel_directory older_sdk_python npm_directory
    debian_rootfs_tar interpreter_wheels harbor_executable container_rootfs debian_mirror
    s3_executable qemu_7_2_usr_directory client_requirements released_checkout
""".split()


def pytest_addoption(parser):
    help_text = "run the tests for Firecracker and ublk, as in `tools/kvm-host pytest --production`"
    parser.addoption("--production", action="store_true", help=help_text)
    parser.addoption("--harbor", action="store_true", help="run only the test with Harbor")
    parser.addoption("--thorough", action="store_true", help="run long tests and full sizes")


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        if config.option.harbor or "harbor_executable" in item.fixturenames:
            return config.option.harbor and "harbor_executable" in item.fixturenames
        if "require_thorough_option" in item.fixturenames and not config.option.thorough:
            return False
        if config.option.production:
            if item.get_closest_marker("slow_in_production") and not config.option.thorough:
                return False
            return item.get_closest_marker("production") or item.get_closest_marker("portable")
        return not item.get_closest_marker("production")

    items[:] = sorted(
        filter(is_selected, items), key=lambda item: "production_run" in item.fixturenames
    )


@pytest.fixture(scope="session")
def backend_settings(pytestconfig):
    return (
        harness.PRODUCTION_BACKENDS if pytestconfig.option.production else harness.EMULATED_BACKENDS
    )


@pytest.fixture(scope="session")
def firecracker_binaries():
    kvm_host.fetch_firecracker()
    kvm_host.fetch_virtiofsd()


@pytest.fixture(scope="session")
def qemu_7_2_usr_directory():
    """The /usr tree of Debian 12's QEMU, which earlier releases used for memory snapshots."""
    return harness.extract_debian_packages("bookworm", "qemu-system-x86", "util-linux")


@pytest.fixture(scope="session")
def production_run(pytestconfig, firecracker_binaries, tmp_path_factory):
    """Run the production suite in the background. The test that awaits it is sorted last."""
    log_path = tmp_path_factory.mktemp("production") / "log"
    # Without --basetemp, deleting old temporary directories could exhaust virtiofsd's descriptors.
    arguments = "--production -q --tb=short -x --durations=5 --basetemp=/tmp/production".split()
    arguments += ["--thorough"] * pytestconfig.option.thorough
    command = [sys.executable, "-m", "tools.testbed.kvm_host", "pytest", *arguments]
    with (
        log_path.open("w") as output,
        subprocess.Popen(
            command, cwd=harness.REPOSITORY_ROOT, stdout=output, stderr=output, process_group=0
        ) as process,
    ):
        yield process, log_path
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)


@pytest.fixture(scope="session")
def wheel_directory(tmp_path_factory):
    """A directory with wheels of the project and of its declared dependencies."""
    directory = tmp_path_factory.mktemp("wheels")
    source_directory = tmp_path_factory.mktemp("source")
    shutil.copytree(harness.REPOSITORY_ROOT / "agentenv", source_directory / "agentenv")
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(harness.REPOSITORY_ROOT / name, source_directory)
    command = [sys.executable, "-m", "pip", "wheel", "-qq", "--wheel-dir", directory]
    subprocess.run(
        [*command, "--constraint", harness.REPOSITORY_ROOT / "constraints.txt", source_directory],
        check=True,
    )
    return directory


@pytest.fixture(scope="session")
def client_requirements():
    """The pinned requirements for each client-only platform. Fails unless all have wheels."""
    command = [sys.executable, *"-m uv pip compile pyproject.toml --only-binary=:all:".split()]
    command += "--constraints=constraints.txt --system-certs -q --no-header --no-annotate".split()
    return {
        platform: subprocess.check_output(
            [*command, f"--python-platform={platform}"], cwd=harness.REPOSITORY_ROOT, text=True
        )
        for platform in ("aarch64-apple-darwin", "aarch64-unknown-linux-gnu")
    }


def install_in_venv(venv_name, requirement):
    """Install `requirement` in a cached virtual environment, and return its `bin` directory."""
    directory = harness.CACHE_DIRECTORY / f"{venv_name}-{sys.implementation.cache_tag}"
    if not (python := directory / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", requirement], check=True)
    return python.parent


@pytest.fixture(scope="session")
def older_sdk_python():
    """The path of a Python interpreter that has an older release of the E2B SDK."""
    return install_in_venv("older-sdk", "e2b==2.45.1") / "python"


@pytest.fixture(scope="session")
def npm_directory():
    """A directory in which the JavaScript SDK and E2B's command line are installed."""
    if int(subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"])) < 26:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this test needs Node.js 26")
    (directory := harness.CACHE_DIRECTORY / "node").mkdir(exist_ok=True)
    for manifest in Path(__file__).parent.glob("clients/package*.json"):
        shutil.copy(manifest, directory)
    subprocess.run(["npm", "ci", "--silent", "--ignore-scripts"], cwd=directory, check=True)
    return directory


@pytest.fixture(scope="session")
def debian_rootfs_tar():
    return images.build_debian_rootfs_tar()


@pytest.fixture(scope="session")
def container_rootfs():
    return systemd_container.build_minimal_rootfs()


@pytest.fixture(scope="session")
def s3_executable():
    """The path of the S3 server, or None if it cannot be installed."""
    if not (executable_path := cluster.find_s3_server()):
        if os.environ.get("CI"):
            pytest.fail("the S3 server needs micromamba")
        warnings.warn("without micromamba, fleets are tested on a file:// store", stacklevel=1)
    return executable_path


@pytest.fixture(scope="session")
def require_thorough_option():
    """Deselect the requesting test unless --thorough is given."""


@pytest.fixture(scope="session")
def select_size(pytestconfig):
    """A function that returns `full_size` with --thorough, and otherwise `sample_size`."""
    return lambda sample_size, full_size: full_size if pytestconfig.option.thorough else sample_size


@pytest.fixture(scope="session")
def released_checkout(require_thorough_option):
    """The last release, set up in its `.cache/home`. Its guests need a host QEMU before 10.0."""
    if not (directory := harness.CACHE_DIRECTORY / "released").exists():
        subprocess.run(["git", "clone", "-q", harness.REPOSITORY_ROOT, directory], check=True)
    subprocess.run(["git", "checkout", "-q", RELEASED_COMMIT], cwd=directory, check=True)
    environment = harness.build_environment(directory / ".cache/home", harness.EMULATED_BACKENDS)
    environment.pop("PYTHONPATH", None)
    subprocess.run([directory / "tools/run", "setup"], env=environment, check=True)
    return directory


@pytest.fixture(scope="session")
def debian_mirror(require_thorough_option):
    return systemd_container.build_debian_mirror()


@pytest.fixture(scope="session")
def interpreter_wheels():
    directory = harness.CACHE_DIRECTORY / "interpreter"
    requirements = harness.REPOSITORY_ROOT / "agentenv/interpreter/requirements.txt"
    command = [sys.executable, "-m", "pip", "download", "-qq", "--dest", directory]
    subprocess.run([*command, *GUEST_PIP_OPTIONS, "--requirement", requirements], check=True)
    return directory


@pytest.fixture(scope="session")
def harbor_executable():
    """The path of Harbor's executable, in its own virtual environment."""
    return install_in_venv("harbor", "harbor[e2b]==0.26.0") / "harbor"


@pytest.fixture(scope="session", autouse=True)
def prepared_state_path(request, backend_settings):
    """Yield the path of a state directory in which `agentenv setup` has run.

    This fixture isolates the network, so it first evaluates the fixtures that download files.
    """
    state_path = (
        harness.CACHE_DIRECTORY / "home"
        if request.config.option.production
        else harness.prepare_state_directory()
    )
    for fixture_name in NETWORK_FIXTURE_NAMES:
        if any(fixture_name in item.fixturenames for item in request.session.items):
            with suppress(pytest.skip.Exception):  # Skip only the tests that request it.
                request.getfixturevalue(fixture_name)
    harness.isolate_network()
    # A reused connection's receive buffer could otherwise hold all of a "stalled" command's output.
    Path("/proc/sys/net/ipv4/tcp_rmem").write_text(f"4096 131072 {2 << 20}")
    with harness.open_state_copy(state_path) as copied_path:
        setup_command = [*harness.AGENTENV_COMMAND, "setup"]
        subprocess.run(
            setup_command, env=harness.build_environment(copied_path, backend_settings), check=True
        )
        yield copied_path


@pytest.fixture(scope="session")
def shared_internet(prepared_state_path):
    with open_simulated_internet() as internet:
        yield internet


@pytest.fixture
def internet(shared_internet):
    shared_internet.dns_queries.clear()
    shared_internet.contacted_addresses.clear()
    return shared_internet


@pytest.fixture
def host_port():
    """A TCP port that listens on all addresses of the node's host."""
    with socket.create_server(("", 0)) as listener:
        yield listener.getsockname()[1]


def delete_sandboxes_and_templates(node):
    while sandboxes := node.http.get("/v2/sandboxes").json():
        for sandbox in sandboxes:
            node.http.delete(f"/sandboxes/{sandbox['sandboxID']}")
    for template in node.http.get("/templates").json():
        if template["templateID"] != "base":
            node.http.delete(f"/templates/{template['templateID']}").raise_for_status()


class CheckedNode(harness.NodeProcess):
    """A node that must not create an asyncio loop, log a traceback or leak a process."""

    def __init__(self, state_path, command_prefix=(), *, ignored_resources=(), **settings):
        self.ignored_resources = ignored_resources
        self.descendant_pids = ()
        super().__init__(
            state_path, [*command_prefix, *ASYNCIO_GUARD_COMMAND], **POOL_SETTINGS | settings
        )

    def start(self):
        super().start()
        leaks.wait_for_processes_to_exit(self.descendant_pids)

    def stop(self, stop_signal=signal.SIGTERM):
        self.descendant_pids = process_stats.list_descendants(self.process.pid)
        status = super().stop(stop_signal)
        if stop_signal != signal.SIGKILL:
            leaks.wait_for_processes_to_exit(self.descendant_pids)
        assert status == (-stop_signal if stop_signal == signal.SIGKILL else 0), (
            self.log_path.read_text()
        )
        assert "Traceback" not in self.log_path.read_text()
        return status

    def run_cli(self, *arguments, **extra_environment):
        environment = harness.build_environment(self.state_directory.path) | extra_environment
        command = [*harness.AGENTENV_COMMAND, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def create_cold_sandbox(self, image, **fields):
        response = self.http.post(
            "/sandboxes-cold", json={"image": image, "timeout": 300, **fields}
        )
        if not response.is_success:
            raise SandboxException(f"{response.status_code}: {response.json()['message']}")
        return Sandbox.connect(response.json()["sandboxID"])

    def restart(self, stop_signal=signal.SIGTERM):
        self.stop(stop_signal)
        self.start()

    def record_baseline(self):
        """Record the resources that `assert_no_leak` compares with, once the pools are full."""
        self.wait_for_pools()
        self.baseline_resources = leaks.collect_resources(self)

    def assert_no_leak(self):
        """Delete all sandboxes and non-base templates, and compare resources with the baseline."""
        delete_sandboxes_and_templates(self)
        self.wait_for_pools()
        leaks.assert_resources_released(self, self.baseline_resources, self.ignored_resources)
        assert "Traceback" not in self.log_path.read_text()


@contextmanager
def open_checked_node(prepared_state_path, ignored_resources=(), **settings):
    with (
        harness.open_state_copy(prepared_state_path) as state_path,
        CheckedNode(state_path, ignored_resources=ignored_resources, **settings) as node,
    ):
        node.record_baseline()
        yield node


@pytest.fixture(scope="session")
def shared_node(prepared_state_path, backend_settings):
    with open_checked_node(prepared_state_path, **backend_settings) as node:
        yield node


@pytest.fixture
def node(shared_node):
    """The shared node, which the SDK uses. It is checked for leaks after the test."""
    os.environ.update(shared_node.sdk_environment)
    yield shared_node
    try:
        shared_node.assert_no_leak()
    except AssertionError:
        shared_node.log_path.write_text("")
        shared_node.record_baseline()  # Later tests must not report the same leak.
        raise


@pytest.fixture(scope="session")
def shared_builder_node(prepared_state_path, backend_settings):
    settings = {"pool_ready": 0, "pool_spares": 0, **backend_settings}
    with open_checked_node(prepared_state_path, leaks.CACHED_RESOURCE_TYPES, **settings) as node:
        yield node


@pytest.fixture
def builder_node(shared_builder_node):
    """A node without pools, whose build cache persists between tests."""
    os.environ.update(shared_builder_node.sdk_environment)
    yield shared_builder_node
    shared_builder_node.assert_no_leak()


@pytest.fixture(scope="session")
def registry(prepared_state_path):
    with images.open_registry() as image_registry:
        yield image_registry


@pytest.fixture(scope="session")
def busybox_layer(debian_rootfs_tar):
    """A tar layer with Alpine's layout: BusyBox, and no bash."""
    with tarfile.open(debian_rootfs_tar) as archive:
        busybox_data = archive.extractfile("./usr/bin/busybox").read()
    applets = "sh cat id ls stat echo df readlink sleep touch md5sum httpd find tail".split()
    return images.build_tar(
        {
            "bin/busybox": {"data": busybox_data, "mode": 0o755},
            **{f"bin/{name}": images.make_symlink_member("busybox") for name in applets},
            "etc/passwd": b"root:x:0:0:root:/root:/bin/ash\n",
            "etc/group": b"root:x:0:root\nwheel:x:10:root\n",
            "etc/profile": b'export PATH=/bin\nfor s in /etc/profile.d/*.sh; do . "$s"; done\n',
        }
    )


@pytest.fixture
def state_path(prepared_state_path):
    """The path of a private copy of the prepared state directory."""
    with harness.open_state_copy(prepared_state_path) as copied_path:
        yield copied_path


@pytest.fixture
def start_node(prepared_state_path, backend_settings, monkeypatch):
    """A factory of nodes that a test may stop, kill or configure. The SDK uses the latest one."""
    with ExitStack() as stack:

        def start_checked_node(ignored_resources=(), **settings):
            node = stack.enter_context(
                open_checked_node(
                    prepared_state_path, ignored_resources, **backend_settings | settings
                )
            )
            stack.callback(node.assert_no_leak)
            for name, value in node.sdk_environment.items():
                monkeypatch.setenv(name, value)
            return node

        yield start_checked_node


@pytest.fixture
def sandbox(node):
    return Sandbox.create()


@pytest.fixture
def envd_client(node, sandbox):
    """A plain HTTP client of the sandbox's data plane."""
    token = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
    with httpx.Client(base_url=node.http.base_url, headers=headers, timeout=60) as client:
        yield client


@pytest.fixture
def open_node_core(state_path, backend_settings):
    """Return a function that opens a node in this process, without its API.

    That context manager yields the `NodeCore` and the base template's snapshot.
    """
    state_directory = StateDirectory(state_path)
    environment = harness.build_environment(state_path, POOL_SETTINGS | backend_settings)
    config = load_config(state_path / "config.toml", environment)

    @asynccontextmanager
    async def open_core_with_base_snapshot():
        async with open_core(state_directory, config, backends, console.track_step) as core:
            (base_template,) = get_template_table(core.database).load_records(BASE_TEMPLATE_ID)
            yield core, base_template.builds[-1].snapshot

    with open_backends(state_directory, config, console.track_step) as backends:
        leak_tracker = leaks.ProcessLeakTracker()
        kernel_objects_before = leaks.count_kernel_objects(state_directory)
        yield open_core_with_base_snapshot
        assert leak_tracker.list_new_pids() == []
        assert leaks.count_kernel_objects(state_directory) == kernel_objects_before
