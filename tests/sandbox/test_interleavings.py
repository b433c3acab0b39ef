"""Operations that are interrupted at any scheduler step, or run concurrently, against a model."""

import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import pytest
import trio
from e2b import Sandbox

from agentenv.errors import NotFoundError
from agentenv.node import create_sandbox_manager
from agentenv.sandbox.idempotency import IdempotencyStore
from agentenv.sandbox.index import SandboxIndex
from agentenv.sandbox.ownership import StandaloneOwnership
from agentenv.sandbox.record import SandboxSettings, get_sandbox_table
from agentenv.sandbox.sandbox import ResumeOptions
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.sandbox.vm import guest_commands
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.repository import LocalTemplateRepository
from tests.workloads import run_command
from tools.testbed import leaks

pytestmark = pytest.mark.slow

MARKER_PATH = "/dev/shm/marker"
"""A file in guest memory whose contents identify the state that a sandbox is in."""


class StepCountdown(trio.abc.Instrument):
    """Calls `action` after `step_count` task steps. Every checkpoint ends a step."""

    def __init__(self, step_count, action):
        self.remaining_steps = step_count
        self._action = action

    def after_task_step(self, task):
        self.remaining_steps -= 1
        if self.remaining_steps == 0:
            self._action()


class InProcessNode:
    """A sandbox manager and a template catalog in the test's process, without the HTTP API."""

    def __init__(self, core, source_snapshot):
        self.core = core
        self.source_snapshot = source_snapshot
        self.leak_tracker = leaks.ProcessLeakTracker()
        index = SandboxIndex(IdempotencyStore(core.database))
        self.sandbox_manager = create_sandbox_manager(core, index, StandaloneOwnership())
        self.catalog = TemplateCatalog(
            LocalTemplateRepository(core.database), core.store, self.sandbox_manager
        )

    async def create_sandbox(self):
        settings = SandboxSettings("base", metadata={}, environment={})
        return await self.sandbox_manager.create_sandbox(
            self.source_snapshot, settings, timeout_seconds=300, size=self.source_snapshot.vm_size
        )

    async def roll_back(self, sandbox):
        await sandbox.roll_back(await self.catalog.resolve_snapshot("snapshot"))

    def collect_resources(self):
        store = self.core.store
        layer_paths = list(store.directory.iterdir())
        return {
            "pids": self.leak_tracker.list_new_pids(),
            "layers": {path.name.partition(".")[0] for path in layer_paths},
            "descriptors": self.leak_tracker.count_new_descriptors()
            - Counter(map(str, layer_paths)),
            "admitted_count": self.core.admission.running_count,
            "reference_counts": dict(store.reference_counter._reference_counts),
        }


async def read_marker(sandbox):
    await sandbox.connect(ResumeOptions(300))
    request = guest_commands.build_start_request("cat", MARKER_PATH)
    return await guest_commands.get_command_output(sandbox.vm.channel, request)


@asynccontextmanager
async def open_in_process_node(open_node_core):
    """Yield a node whose sandboxes start with the marker "old", and roll back to "snapshot"."""
    async with open_node_core() as (core, base_snapshot):
        node = InProcessNode(core, base_snapshot)
        sandbox = await node.create_sandbox()
        for marker in "snapshot", "old":
            script = f"printf {marker} > {MARKER_PATH}"
            await guest_commands.run_shell_script(sandbox.vm.channel, script)
            _, build = await node.catalog.add_snapshot(sandbox, marker, include_memory=True)
        node.source_snapshot = build.snapshot
        await sandbox.kill().wait()
        yield node


async def test_supervisor_error_pauses_sandbox_and_keeps_disk(open_node_core):
    async def raise_error():
        raise ZeroDivisionError

    async with open_in_process_node(open_node_core) as node:
        sandbox = await node.create_sandbox()
        await guest_commands.run_shell_script(sandbox.vm.channel, "echo kept > file; sync")
        sandbox._nursery.start_soon(raise_error)
        with trio.fail_after(30):
            while sandbox.status is SandboxStatus.RUNNING:  # noqa: ASYNC110
                await trio.sleep(0.01)
        assert sandbox.record.last_failure.reason == "internal_error"
        await sandbox.connect(ResumeOptions(300))
        assert await guest_commands.run_shell_script(sandbox.vm.channel, "cat file") == "kept"
        await sandbox.kill().wait()


OPERATIONS = {
    "create": lambda node, sandbox: node.create_sandbox(),
    "fork": lambda node, sandbox: node.sandbox_manager.fork_sandbox(
        sandbox, count=2, timeout_seconds=300
    ),
    "snapshot": lambda node, sandbox: node.catalog.add_snapshot(
        sandbox, "new", include_memory=True
    ),
    "pause": lambda node, sandbox: sandbox.pause(include_memory=True),
    "resume": lambda node, sandbox: sandbox.connect(ResumeOptions(300)),
    "rollback": InProcessNode.roll_back,
    "kill": lambda node, sandbox: node.sandbox_manager.kill_fork_tree(sandbox.record.id),
}


async def run_interrupted_operation(node, operation_name, step_count, *, kill_sandbox):
    """Run an operation, interrupt it after `step_count` steps, and check the resulting state.

    The interruption kills the sandbox if `kill_sandbox` is set, and otherwise cancels the caller.
    A `step_count` of 0 disables it. Returns the number of steps that the operation took.
    """
    sandbox = await node.create_sandbox()
    if operation_name == "resume":
        await sandbox.pause(include_memory=True)
    cancel_scope = trio.CancelScope()
    has_completed = False
    countdown = StepCountdown(step_count, sandbox.kill if kill_sandbox else cancel_scope.cancel)
    trio.lowlevel.add_instrument(countdown)
    with cancel_scope, suppress(NotFoundError):
        await OPERATIONS[operation_name](node, sandbox)
        has_completed = True
    trio.lowlevel.remove_instrument(countdown)

    new_sandboxes = [candidate for candidate in node.sandbox_manager if candidate is not sandbox]
    expected_count = {"create": 1, "fork": 2}.get(operation_name, 0) if has_completed else 0
    assert len(new_sandboxes) == expected_count
    for new_sandbox in new_sandboxes:
        assert await read_marker(new_sandbox) == "old"
    if sandbox.status is not SandboxStatus.ENDED:
        was_interrupted = countdown.remaining_steps <= 0 < step_count
        assert not (kill_sandbox and was_interrupted)
        allowed_markers = {"old"}
        if operation_name == "rollback":
            allowed_markers = {"snapshot"} if has_completed else {"old", "snapshot"}
        assert await read_marker(sandbox) in allowed_markers
    for remaining_sandbox in node.sandbox_manager:
        remaining_sandbox.kill()
    if await node.catalog.get_template("new"):
        await node.catalog.delete_template("new")
    await node.core.database.wait_for_commits()
    assert not get_sandbox_table(node.core.database).load_records()
    return step_count - countdown.remaining_steps


@pytest.mark.timeout(3600)
async def test_operation_interrupted_at_any_step_is_atomic_and_leaks_nothing(
    open_node_core, pytestconfig
):
    async with open_in_process_node(open_node_core) as node:
        await trio.sleep(0.5)
        baseline_resources = node.collect_resources()
        rng = random.Random(0)
        for operation_name, kill_sandbox in itertools.product(OPERATIONS, (False, True)):
            if kill_sandbox and operation_name in ("create", "kill"):
                continue
            total_steps = await run_interrupted_operation(
                node, operation_name, step_count=0, kill_sandbox=kill_sandbox
            )
            step_counts = range(1, total_steps + 1)
            if not pytestconfig.option.thorough:
                step_counts = rng.sample(step_counts, 3)
            for step_count in step_counts:
                await run_interrupted_operation(
                    node, operation_name, step_count, kill_sandbox=kill_sandbox
                )
                with trio.move_on_after(20):
                    while node.collect_resources() != baseline_resources:  # noqa: ASYNC110
                        await trio.sleep(0.005)
                test_case = operation_name, step_count, kill_sandbox
                assert node.collect_resources() == baseline_resources, test_case
            print(operation_name, "killed" if kill_sandbox else "cancelled", total_steps)


def apply_model_operation(state, operation_name):
    """Return the expected HTTP status, the next state, and the marker of a new sandbox.

    A state is a lifecycle phase and a marker. An "expiring" sandbox runs until the "expire"
    operation, because requests that were submitted before its deadline are still executed.
    """
    phase, marker = state
    if operation_name == "expire":
        return None, ("deleted", None) if phase == "expiring" else state, None
    if operation_name == "create":
        return 201, state, "snapshot"
    if phase == "deleted":
        return 404, state, None
    is_running = phase != "paused"
    return {
        "pause": (204, ("paused", marker), None) if is_running else (409, state, None),
        "connect": (200 if is_running else 201, ("running", marker), None),
        "rollback": (204, (phase, "snapshot"), None),
        "fork": (201, state, marker) if is_running else (409, state, None),
        "timeout": (204, ("expiring", marker), None) if is_running else (404, state, None),
        "kill": (204, ("deleted", None), None),
    }[operation_name]


def matches_model(history, final_state):
    """Return whether the model, run in the order of `history`, gives the observed results."""
    state = "running", "old"
    for operation_name, observed_result in history:
        status_code, state, child_marker = apply_model_operation(state, operation_name)
        if (status_code, child_marker) != observed_result:
            return False
    return state == final_state


def test_concurrent_operations_are_serializable(node, sandbox, pytestconfig):
    def send_operation(operation_name):
        """Return the HTTP status, and the marker of the sandbox that was created, if any."""
        if operation_name == "create":
            response = node.http.post("/v2/sandboxes", json={"templateID": snapshot_id})
        elif operation_name == "kill":
            response = node.http.delete(target_path)
        else:
            bodies = {"rollback": {"snapshotID": snapshot_id}, "timeout": {"timeout": 0}}
            body = bodies.get(operation_name, {})
            response = node.http.post(f"{target_path}/{operation_name}", json=body)
        if operation_name not in ("create", "fork") or response.status_code != 201:
            return response.status_code, None
        child = response.json()[0]["sandbox"] if operation_name == "fork" else response.json()
        return 201, Sandbox.connect(child["sandboxID"]).files.read(MARKER_PATH)

    sandbox.files.write(MARKER_PATH, "snapshot")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    sandbox.files.write(MARKER_PATH, "old")
    rng = random.Random(0)
    weighted_names = ["pause", "connect", "rollback", "fork"] * 3 + ["timeout", "kill", "create"]
    with ThreadPoolExecutor(4) as executor:
        for _ in range(300 if pytestconfig.option.thorough else 15):
            (target,) = sandbox.fork()
            target_path = f"/sandboxes/{target.sandbox_id}"
            operation_names = rng.sample(weighted_names, 4)
            results = executor.map(send_operation, operation_names)
            history = [*zip(operation_names, results, strict=True), ("expire", (None, None))]
            # This request goes through the operation queue, so it waits for a pending expiry.
            node.http.put(f"{target_path}/paused-retention", json={})
            phase = node.http.get(target_path).json().get("state", "deleted")
            marker = None if phase == "deleted" else target.connect().files.read(MARKER_PATH)
            assert any(
                matches_model(permutation, (phase, marker))
                for permutation in itertools.permutations(history)
            ), (history, phase, marker)
            for sandbox_info in node.http.get("/v2/sandboxes").json():
                if sandbox_info["sandboxID"] != sandbox.sandbox_id:
                    Sandbox.kill(sandbox_info["sandboxID"])
    assert run_command(sandbox, f"cat {MARKER_PATH}") == "old"
