"""The lifecycle webhook."""

import json
import signal
import subprocess
import time

import pytest
from e2b import Sandbox, SandboxException, ServiceBusyException

from tests.images.registry_proxies import open_http_server
from tests.workloads import run_command
from tools.testbed.harness import wait_until

# Each constant is an event name, and whether the event's network namespace has the tap device.
START_EVENT = "start", True
STOP_EVENT = "stop", True


@pytest.mark.slow
def test_hook_receives_every_start_and_stop_and_can_reject_start(start_node):
    payloads = []

    def handle_request(request):
        """Record the payload, and respond to a start as the sandbox's metadata specifies."""
        payload = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        if namespace_path := payload["networkNamespace"]:
            links = subprocess.check_output(["nsenter", f"--net={namespace_path}", "ip", "link"])
            payload["networkNamespace"] = b"tap0" in links
        payloads.append(payload)
        is_start = payload["event"] == "start"
        hook_response = payload["metadata"].get("hook_response", "200") if is_start else "200"
        if hook_response == "timeout":
            time.sleep(3)
            hook_response = "200"
        return int(hook_response), {}, b"over quota"

    def pop_events(min_count):
        wait_until(lambda: len(payloads) >= min_count)
        events = [(payload["event"], payload["networkNamespace"]) for payload in payloads]
        payloads.clear()
        return events

    with open_http_server(handle_request) as address:
        node = start_node(hooks_url=f"http://{address}/hook", hooks_timeout_seconds=2)
        sandbox = Sandbox.create()
        sandbox.pause()
        wait_until(lambda: len(payloads) == 2)
        identities = {(payload["sandboxID"], payload["templateID"]) for payload in payloads}
        assert identities == {(sandbox.sandbox_id, "base")}
        sandbox.connect().fork()[0].kill()
        assert payloads[0]["instanceID"] == payloads[1]["instanceID"] != payloads[2]["instanceID"]
        assert pop_events(5) == [START_EVENT, STOP_EVENT, START_EVENT, START_EVENT, STOP_EVENT]

        for hook_response, expected_message, expected_events in [
            ("403", "rejected the sandbox: over quota", [START_EVENT]),
            ("500", "hook responded with status 500", [START_EVENT, STOP_EVENT]),
            ("timeout", "hook did not respond within", [START_EVENT, STOP_EVENT]),
        ]:
            with pytest.raises((SandboxException, ServiceBusyException), match=expected_message):
                Sandbox.create(metadata={"hook_response": hook_response})
            assert pop_events(len(expected_events)) == expected_events
        assert run_command(sandbox, "echo alive") == "alive"

        node.restart(signal.SIGKILL)
        assert pop_events(1) == [("stop", None)]
    with pytest.raises(
        (SandboxException, ServiceBusyException), match=r"hook is unreachable|hook did not respond"
    ):
        sandbox.connect()
    assert sandbox.get_info().state == "paused"
