"""The monitoring routes, the context fields of log lines, and the dashboard."""

import re
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from e2b import Sandbox
from prometheus_client.parser import text_string_to_metric_families

from tests.workloads import run_command
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow

CHROMIUM_FLAGS = "--headless --no-sandbox --disable-gpu --disable-background-networking".split()


def scrape_metrics(node):
    """Scrape with a bearer token, as Prometheus does. Return values by (name, *label values)."""
    headers = {"Authorization": f"Bearer {node.sdk_environment['E2B_API_KEY']}"}
    text = httpx.get(f"{node.http.base_url}/metrics", headers=headers).raise_for_status().text
    return {
        (sample.name.removeprefix("agentenv_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_monitoring_routes_require_api_key(node):
    headers = {"Authorization": "Bearer wrong"}
    for path in "metrics", "nodes", "overview", "tasks", "sandboxes/x/console":
        assert httpx.get(f"{node.http.base_url}/{path}", headers=headers).status_code == 401


def test_metrics_count_operations_phases_pools_and_memory(node):
    metrics_before = scrape_metrics(node)
    sandbox = Sandbox.create()
    run_command(sandbox, "head -c 30M /dev/zero > /dev/shm/a")
    sandbox.fork()[0].pause()
    sandbox.fork()[0].kill()
    metrics_after = scrape_metrics(node)

    def get_increase(*series_key):
        return metrics_after[series_key] - metrics_before.get(series_key, 0)

    for operation, expected_count in {"create": 1, "fork": 2, "pause": 1, "kill": 1}.items():
        assert get_increase("operation_seconds_count", operation) == expected_count
    for phase in "freeze", "stop", "write_memory", "commit", "first_answer":
        assert 0 < get_increase("phase_seconds_sum", phase) < 60
    assert metrics_after["sandboxes", "running"] == 1
    assert metrics_after["sandboxes", "paused"] == 1
    assert 30 << 20 < metrics_after["memory_bytes", "private"] < 200 << 20
    assert 1 << 20 < metrics_after["memory_bytes", "shared"] < 200 << 20
    assert get_increase("stored_bytes", "layers") > 30 << 20
    assert metrics_before["pooled", "ready"] == 1
    assert get_increase("pool_takes_total", "hit") >= 1
    assert get_increase("loop_lag_seconds_count") > 0


def test_nodes_tasks_and_console_routes_report_running_sandbox(node, sandbox):
    (node_view,) = node.http.get("/nodes").json()
    assert (node_view["status"], node_view["sandboxCount"]) == ("ready", 1)
    assert node_view["metrics"]["allocatedMemoryBytes"] == 512 << 20
    task_pattern = (
        rf"Sandbox.run_supervisor agentenv.sandbox.operation_queue:\d+ \[{sandbox.sandbox_id}\]"
    )
    task_tree = node.http.get("/tasks").text
    assert re.search(task_pattern, task_tree), task_tree
    run_command(sandbox, r"printf 'marker\033[2J\n' > /dev/console", user="root")
    console_path = f"/sandboxes/{sandbox.sandbox_id}/console"
    wait_until(lambda: "marker?[2J" in node.http.get(console_path).text)


def test_log_line_includes_sandbox_id_and_request_id(node, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    invalid_request_id = "id with spaces"
    pause_response = node.http.post(f"{path}/pause", headers={"X-Request-ID": "client-1"})
    resume_response = node.http.post(
        f"{path}/connect", headers={"X-Request-ID": invalid_request_id}
    )
    assert pause_response.headers["X-Request-ID"] == "client-1"
    log_text = node.log_path.read_text()
    generated_request_id = resume_response.headers["X-Request-ID"]
    for request_id, event in ("client-1", "paused"), (generated_request_id, "resumed"):
        assert f"INFO sandbox_id={sandbox.sandbox_id} request_id={request_id} {event}\n" in log_text
    assert invalid_request_id not in log_text


def post_webdriver_command(client, path, **parameters):
    value = client.post(path, json=parameters).json()["value"]
    assert not (isinstance(value, dict) and "error" in value), value
    return value


@contextmanager
def open_browser():
    """Start headless Chromium, and yield a function that sends a WebDriver command to it."""
    argv = ["chromedriver", "--port=0"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as driver:
        try:
            matches = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            port = next(filter(None, matches))[1]
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
                capabilities = {"alwaysMatch": {"goog:chromeOptions": {"args": CHROMIUM_FLAGS}}}
                session = post_webdriver_command(client, "/session", capabilities=capabilities)
                session_path = f"/session/{session['sessionId']}"

                def send_command(path, **parameters):
                    return post_webdriver_command(client, session_path + path, **parameters)

                try:
                    yield send_command
                finally:
                    client.delete(session_path)
        finally:
            driver.kill()


def test_dashboard_shows_live_fork_tree_after_authentication(node):
    def evaluate_script(expression):
        return send_command("/execute/sync", script=f"return {expression}", args=[])

    def submit_api_key(api_key):
        (element_id,) = send_command("/element", using="css selector", value="input").values()
        send_command(f"/element/{element_id}/clear")
        send_command(f"/element/{element_id}/value", text=f"{api_key}\n")

    def read_rows():
        return evaluate_script(
            "[...document.querySelectorAll('tbody tr')].map(row => row.innerText)"
        )

    parent = Sandbox.create(metadata={"note": "<img src=x>"})
    first_child, second_child = sorted(
        parent.fork(count=2), key=lambda child: child.get_info().started_at
    )
    (grandchild,) = first_child.fork()
    with open_browser() as send_command:
        send_command("/url", url=f"{node.http.base_url}/ui")
        submit_api_key("wrong")
        wait_until(
            lambda: "the API key is missing or wrong" in evaluate_script("document.body.innerText")
        )
        submit_api_key(node.sdk_environment["E2B_API_KEY"])
        wait_until(read_rows)
        assert [row.split("\t")[0] for row in read_rows()] == [
            parent.sandbox_id,
            f"├─ {first_child.sandbox_id}",
            f"│  └─ {grandchild.sandbox_id}",
            f"└─ {second_child.sandbox_id}",
        ]
        assert re.search(r"running\t.*\t\d+ MiB\t.*\tnote=<img src=x>$", read_rows()[0])
        assert evaluate_script("document.querySelectorAll('[aria-label=fork] circle').length") >= 2
        # The content security policy gives the page an opaque origin, and allows its style sheet.
        assert evaluate_script("origin") == "null"
        assert evaluate_script("getComputedStyle(document.body).marginTop") == "32px"
        second_child.pause()
        wait_until(lambda: "paused" in read_rows()[3])
