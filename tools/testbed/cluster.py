"""A local fleet for tests and benchmarks: real etcd and S3 servers, and one namespace per node.

The caller must have called `harness.isolate_network`. Its network namespace runs the servers and
routes between the nodes, so it can partition a node from everything except the caller.
"""

import json
import os
import re
import secrets
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import trio
from e2b import Sandbox

from agentenv.fleet.cluster.peer_client import PeerClient
from agentenv.linux.namespaces import enter_network_namespace
from agentenv.state_directory import StateDirectory
from tools.testbed import harness
from tools.testbed.harness import NodeProcess, wait_until
from tools.testbed.internet import create_network_namespace, run_ip_batch

SERVICES_ADDRESS = "10.77.0.1"
ETCD_PORT = 2379
S3_PORT = 8333
API_KEY = "e2b_" + "0123456789" * 4
_S3_ACCESS_KEY = "agentenv"
_S3_SECRET_KEY = "s3-secret"


def find_s3_server() -> Path | None:
    """Return the SeaweedFS executable, or None if it is missing and micromamba is not available.

    The first call installs SeaweedFS, and needs the network.
    """
    install_prefix = harness.CACHE_DIRECTORY / "seaweedfs"
    executable = install_prefix / "bin/weed"
    if not executable.exists() and shutil.which("micromamba"):
        command = "micromamba create -qy -c conda-forge seaweedfs -p".split()
        subprocess.run([*command, str(install_prefix)], check=True)
    return executable if executable.exists() else None


@contextmanager
def open_server_process(
    command: Sequence[object], log_path: Path, is_ready: Callable[[], object]
) -> Iterator[None]:
    """Run `command` with its output in `log_path`, wait until `is_ready()`, and kill it on exit."""

    def has_started() -> object:
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} did not start:\n{log_path.read_text()[-2000:]}")
        with suppress(httpx.TransportError):
            return is_ready()
        return False

    argv = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
    with (
        log_path.open("a") as log_file,
        subprocess.Popen(argv, stdout=log_file, stderr=log_file) as process,
    ):
        try:
            wait_until(has_started, timeout_seconds=90)
            yield
        finally:
            process.kill()


def build_etcd_command(data_directory: Path, client_url: str) -> list[object]:
    """Return the command for a single-member etcd. Its peer port is the client port plus one."""
    peer_url = f"http://127.0.0.1:{int(client_url.rpartition(':')[2]) + 1}"
    urls = {"listen-client": client_url, "advertise-client": client_url, "listen-peer": peer_url}
    options = (f"--{name}-urls={value}" for name, value in urls.items())
    return [
        "etcd",
        f"--data-dir={data_directory}",
        "--election-timeout=500",
        "--heartbeat-interval=100",
        *options,
    ]


@contextmanager
def open_s3_server(executable: Path, work_directory: Path, host: str) -> Iterator[dict[str, str]]:
    """Run SeaweedFS with one bucket, and yield the settings of the `[store]` section for it."""
    identity = {
        "name": "node",
        "credentials": [{"accessKey": _S3_ACCESS_KEY, "secretKey": _S3_SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (work_directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (work_directory / "s3").mkdir()
    options = f"""
        -ip={host} -ip.bind={host} -s3 -s3.port={S3_PORT} -volume.port=8334 -volume.max=100
        -master.telemetry=false -master.volumeSizeLimitMB=1024
    """
    command = [
        executable,
        "server",
        f"-dir={work_directory}/s3",
        f"-s3.config={work_directory}/s3.json",
        *options.split(),
    ]
    endpoint = f"http://{host}:{S3_PORT}"
    filer_url = f"http://{host}:8888"

    def is_ready() -> bool:
        return httpx.get(endpoint).status_code == 403 and httpx.get(filer_url).is_success

    with open_server_process(command, work_directory / "s3.log", is_ready):
        httpx.post(f"{filer_url}/buckets/sandboxes/", timeout=30).raise_for_status()
        yield {
            "url": "s3://sandboxes/fleet",
            "endpoint": endpoint,
            "region": "local",
            "access_key": _S3_ACCESS_KEY,
            "secret_key": _S3_SECRET_KEY,
        }


@contextmanager
def open_state_copy_with_new_layer_ids(prepared_state_path: Path) -> Iterator[Path]:
    """Yield a copy of a state directory with new layer names, as if it were set up separately."""
    new_layer_ids: dict[str, str] = {}

    def replace_layer_ids(text: str) -> str:
        return re.sub(
            r"[0-9a-f]{32}(?=\.)", lambda match: new_layer_ids.get(match[0], match[0]), text
        )

    with harness.open_state_copy(prepared_state_path) as state_path:
        state_directory = StateDirectory(state_path)
        with closing(sqlite3.connect(state_directory.database_path)) as database, database:
            # The packages layer keeps its name, which is part of the next setup step's fingerprint.
            # No snapshot refers to that layer.
            query = "SELECT layers FROM records WHERE id = 'packages'"
            (packages_layer_name,) = database.execute(query).fetchone()
            for path in list(state_directory.layers_directory.iterdir()):
                if not path.name.startswith(packages_layer_name):
                    new_id = new_layer_ids.setdefault(path.name[:32], secrets.token_hex(16))
                    path.rename(path.with_name(new_id + path.name[32:]))
            database.create_function("replace_ids", 1, replace_layer_ids)
            database.execute(
                "UPDATE records SET document = replace_ids(document), layers = replace_ids(layers)"
            )
        yield state_path


class LocalCluster:
    """Starts the nodes of a fleet and injects network faults. `exit_stack` stops the nodes."""

    def __init__(
        self, prepared_state_path: Path, store_settings: Mapping[str, str], exit_stack: ExitStack
    ) -> None:
        self.store_settings = dict(store_settings)
        self.nodes: list[NodeProcess] = []
        self.node_settings: dict[str, object] = {
            f"store_{name}": value for name, value in store_settings.items()
        }
        self.node_settings |= {
            "fleet_etcd": f"http://{SERVICES_ADDRESS}:{ETCD_PORT}",
            "api_key": API_KEY,
        }
        self._prepared_state_path = prepared_state_path
        self._exit_stack = exit_stack

    def add_node(self, node_factory: Callable[..., NodeProcess], **settings: object) -> NodeProcess:
        """Start a node in a new network namespace. A setting of None removes the fleet's default.

        `node_factory` receives a state path, a command prefix that enters the namespace, and the
        settings as keyword arguments.
        """
        exit_stack = self._exit_stack
        subnet_prefix = f"10.77.{len(self.nodes) + 1}"
        link_name = f"node{len(self.nodes)}"
        namespace_fd = create_network_namespace()
        exit_stack.callback(os.close, namespace_fd)
        namespace_path = f"/proc/{os.getpid()}/fd/{namespace_fd}"
        run_ip_batch(f"link add {link_name} type veth peer name fleet netns {namespace_path}")
        exit_stack.callback(run_ip_batch, f"link delete {link_name}")
        run_ip_batch(f"address add {subnet_prefix}.1/24 dev {link_name}\nlink set {link_name} up")
        with enter_network_namespace(namespace_fd):
            run_ip_batch(
                f"address add {subnet_prefix}.2/24 dev fleet\nlink set fleet up\nlink set lo up"
            )
            run_ip_batch(f"route add 10.77.0.0/16 via {subnet_prefix}.1")
        state_path = exit_stack.enter_context(
            open_state_copy_with_new_layer_ids(self._prepared_state_path)
        )
        settings = self.node_settings | {"api_listen": f"{subnet_prefix}.2:8000"} | settings
        settings = {name: value for name, value in settings.items() if value is not None}
        node = node_factory(state_path, ["nsenter", f"--net={namespace_path}"], **settings)
        self.nodes.append(node)
        node.start()
        exit_stack.callback(lambda: node.stop() if node.process.poll() is None else None)
        return node

    @contextmanager
    def open_node_scope(self) -> Iterator[None]:
        """On exit, stop and remove the nodes that were added inside the block."""
        outer_exit_stack = self._exit_stack
        initial_node_count = len(self.nodes)
        try:
            with ExitStack() as self._exit_stack:
                yield
        finally:
            self._exit_stack = outer_exit_stack
            del self.nodes[initial_node_count:]

    def get_node_id(self, node: NodeProcess) -> str:
        """Return the ID with which `node` last joined the fleet, according to its log."""
        return str(re.findall(r"joined the fleet as node (\w+)", node.log_path.read_text())[-1])

    def create_sandbox_on(self, node: NodeProcess, template: str, **fields: object) -> Sandbox:
        """Create a sandbox on `node` with a peer request, which bypasses placement.

        Afterward the SDK's environment variables refer to `node`.
        """
        node_id = self.get_node_id(node)

        async def send_create_request() -> Any:
            with closing(PeerClient(API_KEY)) as peer_client:
                peer_client.urls_by_node_id[node_id] = str(node.http.base_url)
                body = json.dumps({"templateID": template, **fields}).encode()
                response = await peer_client.send_request(node_id, "POST /v2/sandboxes", body)
                return response.parse_json()

        return connect_via_node(node, trio.run(send_create_request)["sandboxID"])

    @contextmanager
    def _apply_firewall_rules(self, *rules: str) -> Iterator[None]:
        table_name = f"fault{secrets.token_hex(4)}"
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {'; '.join(rules)}; }}"
            for hook in ("input", "forward")
        )
        script = f"table ip {table_name} {{\n" + "\n".join(chains) + "\n}"
        subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)
        try:
            yield
        finally:
            subprocess.run(["nft", "delete", "table", "ip", table_name], check=True)

    @contextmanager
    def partition_node(self, node: NodeProcess) -> Iterator[None]:
        """Drop all packets between `node` and the servers or other nodes during the block."""
        node_address = node.http.base_url.host
        gateway_address = f"{node_address[:-1]}1"
        with self._apply_firewall_rules(
            f"ip saddr {node_address} ip daddr != {gateway_address} drop",
            f"ip daddr {node_address} drop",
        ):
            yield

    @contextmanager
    def block_etcd(self) -> Iterator[None]:
        """Reset the nodes' connections to etcd during the block. The caller can still connect."""
        with self._apply_firewall_rules(
            f"ip saddr != {SERVICES_ADDRESS} tcp dport {ETCD_PORT} reject with tcp reset"
        ):
            yield

    @contextmanager
    def block_store(self) -> Iterator[None]:
        """Make the shared store unavailable during the block."""
        store_url = self.store_settings["url"]
        with ExitStack() as exit_stack:
            if store_url.startswith("file:"):
                store_directory = Path(store_url.removeprefix("file://"))
                renamed_directory = store_directory.rename(f"{store_directory}.unavailable")
                exit_stack.callback(renamed_directory.rename, store_directory)
            else:
                exit_stack.enter_context(
                    self._apply_firewall_rules(f"tcp dport {S3_PORT} reject with tcp reset")
                )
            yield


def connect_via_node(node: NodeProcess, sandbox_id: str) -> Sandbox:
    """Connect to a sandbox through `node`, which need not own it. A paused sandbox is resumed."""
    os.environ.update(node.sdk_environment)
    return Sandbox.connect(sandbox_id)


def read_counter(node: NodeProcess, metric_name: str, label_value: str) -> float:
    """Return the counter `agentenv_{metric_name}_total` for `label_value`, or 0 if it is absent."""
    match = re.search(
        rf'agentenv_{metric_name}_total{{\w+="{label_value}"}} (\S+)',
        node.http.get("/metrics").text,
    )
    return float(match[1]) if match else 0


@contextmanager
def open_cluster(prepared_state_path: Path, s3_executable: Path | None) -> Iterator[LocalCluster]:
    """Start etcd and the shared store, and yield a cluster without nodes.

    The store is a directory if `s3_executable` is None.
    """
    with ExitStack() as exit_stack:
        work_directory = Path(
            exit_stack.enter_context(tempfile.TemporaryDirectory(dir=harness.CACHE_DIRECTORY))
        )
        run_ip_batch(f"address add {SERVICES_ADDRESS} dev lo")
        exit_stack.callback(run_ip_batch, f"address delete {SERVICES_ADDRESS}/32 dev lo")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        etcd_url = f"http://{SERVICES_ADDRESS}:{ETCD_PORT}"
        command = build_etcd_command(work_directory / "etcd", etcd_url)
        exit_stack.enter_context(
            open_server_process(
                command,
                work_directory / "etcd.log",
                lambda: httpx.get(f"{etcd_url}/health").is_success,
            )
        )
        if s3_executable:
            store_settings = exit_stack.enter_context(
                open_s3_server(s3_executable, work_directory, SERVICES_ADDRESS)
            )
        else:
            (work_directory / "store").mkdir()
            store_settings = {"url": f"file://{work_directory}/store"}
        yield LocalCluster(prepared_state_path, store_settings, exit_stack)
