"""Consistency of sandbox memory under random drains, restarts and outages."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import httpx
import pytest

from tools.testbed import leaks
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow


class CounterClient:
    """Increments a counter in a sandbox's memory via random nodes, and detects lost writes."""

    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.rng = random.Random(seed)
        self.sandbox_info = None
        self.possible_values = {0}
        """The values that the counter may have. After a failed write there are two."""
        self.check_count = 0

    def send_request(self, method, path, **options):
        """Send a request to a random node. Return None if the connection fails."""
        node = self.rng.choice(self.cluster.nodes)
        url = node.http.base_url.join(path)
        auth_headers = {"X-API-Key": node.sdk_environment["E2B_API_KEY"]}
        options["headers"] = auth_headers | options.get("headers", {})
        try:
            response = httpx.request(method, url, timeout=60, verify=False, **options)
        except httpx.NetworkError, httpx.RemoteProtocolError:
            return None
        assert response.status_code != 500, response.text
        return response

    def request_counter_file(self, method, **options):
        headers = {
            "E2b-Sandbox-Id": self.sandbox_info["sandboxID"],
            "X-Access-Token": self.sandbox_info["envdAccessToken"],
            "Content-Type": "application/octet-stream",
        }
        return self.send_request(method, "/files?path=/dev/shm/count", headers=headers, **options)

    def check_and_increment_counter(self):
        read_response = self.request_counter_file("GET")
        if not read_response or read_response.status_code not in (200, 404):
            return
        value = int(read_response.text) if read_response.is_success else 0
        assert value in self.possible_values
        write_response = self.request_counter_file("POST", content=str(value + 1))
        is_acknowledged = write_response and write_response.is_success
        self.possible_values = {value + 1} if is_acknowledged else {value, value + 1}
        self.check_count += 1

    def run_iteration(self):
        """Create the sandbox, or else resume it, increment the counter, and possibly pause it."""
        if not self.sandbox_info:
            response = self.send_request("POST", "/v2/sandboxes", json={"templateID": "seed"})
            if response and response.is_success:
                self.sandbox_info = response.json()
            return
        sandbox_path = f"/sandboxes/{self.sandbox_info['sandboxID']}"
        response = self.send_request("POST", f"/v2{sandbox_path}/connect", json={})
        if not (response and response.is_success):
            assert not response or response.status_code != 404, response.text
            return
        self.check_and_increment_counter()
        for action in ["pause", "publish"][: self.rng.randrange(3)]:
            self.send_request("POST", f"{sandbox_path}/{action}")


def test_no_write_is_lost_during_drains_restarts_and_outages(cluster, select_size):
    rng = random.Random(0)
    stop_event = threading.Event()
    clients = [CounterClient(cluster, seed) for seed in range(3)]
    faults = ["drain", "restart", "drain", "etcd", "drain", "store"] * select_size(1, 10)
    outages_by_fault = {"etcd": cluster.block_etcd, "store": cluster.block_store}

    def run_client(client):
        try:
            while not stop_event.is_set():
                client.run_iteration()
                time.sleep(0.02)
        finally:
            stop_event.set()

    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(run_client, client) for client in clients]
        try:
            for fault in faults:
                node = rng.choice(cluster.nodes)
                if fault == "drain":
                    node.http.post("/nodes/self/drain")
                    node.http.delete("/nodes/self/drain")
                elif fault == "restart":
                    node.restart(signal.SIGTERM)
                with outages_by_fault.get(fault, nullcontext)():
                    if stop_event.wait(1 + rng.random()):
                        break
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    assert all(client.check_count > 3 for client in clients)
    wait_until(lambda: cluster.nodes[0].http.get("/v2/sandboxes").is_success)
    running_count = len(cluster.nodes[0].http.get("/v2/sandboxes?state=running").json())
    wait_until(
        lambda: sum(len(leaks.list_vmm_pids(node)) for node in cluster.nodes) == running_count
    )
