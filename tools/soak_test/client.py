"""A soak test client, which runs random operations and checks the results against its model."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce

import httpx
from e2b import Sandbox, SandboxException, Template

from agentenv.errors import ErrorCode
from tools.soak_test.model import (
    DISK_DIRECTORY,
    MEMORY_DIRECTORY,
    ExpectedContents,
    Fault,
    FileDigest,
    InvariantViolationError,
    SandboxModel,
    SandboxState,
)
from tools.testbed.harness import wait_until

_MAX_SANDBOXES = 3
_MAX_SNAPSHOTS = 3
_LARGE_FILE_BYTES = 40 << 20
"""A size above the threshold at which a capture uses pre-copy."""
_SANDBOX_TIMEOUT_SECONDS = 3600
_COMMAND_TIMEOUT_SECONDS = 300
_POLL_TIMEOUT_SECONDS = 120

type _Operation = Callable[[str], None]
"""A bound method of `SoakClient` that takes a sandbox ID. Some operations ignore the ID."""


class SoakClient:
    """A client that owns sandboxes and snapshots, and keeps a model of each.

    An operation adds its possible outcomes to the model before its request, and removes the other
    possibilities once the request succeeds. If a fault raises an exception in between, the model
    therefore allows both outcomes, until `reconcile_model` finds the actual one.
    """

    _http: httpx.Client

    def __init__(self, name: str, seed: int) -> None:
        self.operation_counts = Counter[str]()
        self.verified_bytes = 0
        self._name = name
        self._random = random.Random(f"{seed} {name}")
        self._models_by_id: dict[str, SandboxModel] = {}
        self._contents_by_snapshot: dict[str, ExpectedContents] = {}
        self._unconfirmed_snapshot_names: set[str] = set()
        """The names of the snapshots that may or may not exist."""
        self._expired_sandbox_ids: set[str] = set()
        """The IDs of expired sandboxes, which can reappear if the node crashes as they expire."""
        self._pending_create_contents: ExpectedContents | None = None
        """The contents of any sandbox whose create or fork request has received no response."""
        self._seen_crash_times: set[str] = set()
        """The times of the VMM crashes that the model has accounted for."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_http"}

    def attach_to_node(self, http: httpx.Client) -> None:
        """Send API requests with `http`. Call this after each start of the node."""
        self._http = http

    def run_random_operation(self, on_start: Callable[[], None] = lambda: None) -> None:
        """Choose a valid operation and a sandbox, call `on_start`, and run the operation."""
        operation, sandbox_id = self._choose_operation()
        on_start()
        operation(sandbox_id)
        self.operation_counts[operation.__name__.removeprefix("_")] += 1

    def _choose_operation(self) -> tuple[_Operation, str]:
        """Return an operation and a sandbox ID, which is empty if the client has no sandbox."""
        weights_by_operation: dict[_Operation, float] = {
            self._write_file: 20,
            self._write_large_file: 2,
            self._sync_disk: 8,
            self._verify_contents: 8,
            self._create_sandbox: 8,
            self._fork_sandbox: 8,
            self._pause_sandbox: 10,
            self._pause_without_memory: 1,
            self._create_snapshot: 8,
            self._roll_back_sandbox: 8,
            self._delete_snapshot: 3,
            self._kill_sandbox: 3,
            self._expire_sandbox: 2,
            self._trigger_kernel_panic: 1,
            self._reboot_guest: 1,
            self._build_template: 0.3,
        }
        operations_allowed_while_paused = (
            self._create_sandbox,
            self._kill_sandbox,
            self._roll_back_sandbox,
            self._delete_snapshot,
            self._build_template,
        )
        (operation,) = self._random.choices(
            list(weights_by_operation), list(weights_by_operation.values())
        )
        sandbox_count = len(self._models_by_id)
        snapshot_count = len(self._contents_by_snapshot)
        if operation in (self._create_sandbox, self._fork_sandbox):
            if sandbox_count >= _MAX_SANDBOXES:
                operation = self._kill_sandbox
        elif operation in (self._create_snapshot, self._build_template):
            if snapshot_count >= _MAX_SNAPSHOTS:
                operation = self._delete_snapshot
        elif operation in (self._roll_back_sandbox, self._delete_snapshot) and not snapshot_count:
            operation = self._create_snapshot
        sandbox_id = self._random.choice(list(self._models_by_id) or [""])
        if not sandbox_id:
            operation = self._create_sandbox
        elif not self._is_running(sandbox_id) and operation not in operations_allowed_while_paused:
            operation = self._resume_sandbox
        return operation, sandbox_id

    def _is_running(self, sandbox_id: str) -> bool:
        return SandboxState.RUNNING in self._models_by_id[sandbox_id].possible_states

    def _get_expected_contents(self, sandbox_id: str) -> ExpectedContents:
        (contents,) = self._models_by_id[sandbox_id].possible_contents
        return contents

    def _record_running_sandbox(self, sandbox_id: str, contents: ExpectedContents) -> None:
        self._models_by_id[sandbox_id] = SandboxModel.from_state(contents, SandboxState.RUNNING)

    @contextmanager
    def _track_transition(
        self, sandbox_id: str, contents: ExpectedContents, state: SandboxState
    ) -> Iterator[None]:
        """Allow `contents` and `state` during the block, and require them once it succeeds."""
        new_model = SandboxModel.from_state(contents, state)
        self._models_by_id[sandbox_id] = self._models_by_id[sandbox_id].union(new_model)
        yield
        if state is SandboxState.DELETED:
            del self._models_by_id[sandbox_id]
        else:
            self._models_by_id[sandbox_id] = new_model

    def _connect_to_sandbox(self, sandbox_id: str) -> Sandbox:
        sandbox = Sandbox.connect(sandbox_id, timeout=_SANDBOX_TIMEOUT_SECONDS, retries=0)
        if self._find_new_crash_time(self._http.get(f"/sandboxes/{sandbox_id}")):
            raise SandboxException(
                f"connect booted sandbox {sandbox_id} from its disk, because its VMM had crashed"
            )
        return sandbox

    def _find_new_crash_time(self, details_response: httpx.Response) -> str | None:
        """Return the time of the sandbox's last VMM crash, unless the model accounts for it."""
        failure = details_response.json().get("lastFailure", {})
        is_new_crash = (
            failure.get("reason") == "vmm_crashed" and failure["time"] not in self._seen_crash_times
        )
        return failure["time"] if is_new_crash else None

    def _run_command(self, sandbox_id: str, command: str) -> str:
        sandbox = self._connect_to_sandbox(sandbox_id)
        return sandbox.commands.run(command, timeout=_COMMAND_TIMEOUT_SECONDS).stdout

    @contextmanager
    def _track_write(self, sandbox_id: str, path: str, data: bytes) -> Iterator[None]:
        """Allow any contents for `path` during the block, and require `data` once it succeeds."""
        old_contents = self._get_expected_contents(sandbox_id)
        self._record_running_sandbox(sandbox_id, old_contents.without_files(path))
        yield
        self._record_running_sandbox(
            sandbox_id, old_contents.with_file(path, FileDigest.from_bytes(data))
        )

    def _write_file(self, sandbox_id: str) -> None:
        directory = self._random.choice([MEMORY_DIRECTORY, DISK_DIRECTORY, DISK_DIRECTORY])
        path = f"{directory}/{self._random.randrange(4)}"
        data = self._random.randbytes(round(2 ** self._random.uniform(0, 19)))
        with self._track_write(sandbox_id, path, data):
            self._connect_to_sandbox(sandbox_id).files.write(path, data)

    def _write_large_file(self, sandbox_id: str) -> None:
        path = f"{self._random.choice([MEMORY_DIRECTORY, DISK_DIRECTORY])}/large"
        # The line's length does not divide the page size, so adjacent pages differ.
        line = self._random.randbytes(500).hex()
        data = (f"{line}\n".encode() * (_LARGE_FILE_BYTES // len(line)))[:_LARGE_FILE_BYTES]
        with self._track_write(sandbox_id, path, data):
            self._run_command(sandbox_id, f"yes {line} | head -c {_LARGE_FILE_BYTES} > {path}")

    def _sync_disk(self, sandbox_id: str) -> None:
        self._run_command(sandbox_id, f"sync --file-system {DISK_DIRECTORY}")
        self._record_running_sandbox(
            sandbox_id, self._get_expected_contents(sandbox_id).after_flush()
        )

    def _verify_contents(self, sandbox_id: str) -> None:
        """Require that the sandbox's files match its model, and discard the other possibilities."""
        candidates = self._models_by_id[sandbox_id].possible_contents
        paths = sorted({path for contents in candidates for path in contents.digests_by_path})
        output = self._run_command(sandbox_id, f"md5sum /dev/null {' '.join(paths)}; true")
        actual_md5_by_path = {path: md5 for md5, path in map(str.split, output.splitlines())}
        matching_candidates = [
            contents
            for contents in candidates
            if all(
                actual_md5_by_path.get(path) == digest.md5
                for path, digest in contents.digests_by_path.items()
            )
        ]
        if not matching_candidates:
            raise InvariantViolationError(
                f"sandbox {sandbox_id} contains {actual_md5_by_path}; expected one of {candidates}"
            )
        contents = reduce(ExpectedContents.intersection, matching_candidates)
        self.verified_bytes += sum(
            digest.size_bytes for digest in contents.digests_by_path.values()
        )
        self._record_running_sandbox(sandbox_id, contents)

    @contextmanager
    def _track_sandbox_creation(self, contents: ExpectedContents) -> Iterator[list[Sandbox]]:
        """Yield a list for the sandboxes that the block creates, and then verify `contents`."""
        self._pending_create_contents = contents
        new_sandboxes: list[Sandbox] = []
        yield new_sandboxes
        for sandbox in new_sandboxes:
            self._record_running_sandbox(sandbox.sandbox_id, contents)
        self._pending_create_contents = None
        for sandbox in new_sandboxes:
            self._verify_contents(sandbox.sandbox_id)

    def _create_sandbox(self, _sandbox_id: str) -> None:
        template_name = self._random.choice(["base", *self._contents_by_snapshot])
        contents = self._contents_by_snapshot.get(template_name, ExpectedContents())
        with self._track_sandbox_creation(contents) as new_sandboxes:
            sandbox = Sandbox.create(
                template_name,
                timeout=_SANDBOX_TIMEOUT_SECONDS,
                metadata={"client": self._name},
                retries=0,
            )
            new_sandboxes.append(sandbox)

    def _fork_sandbox(self, sandbox_id: str) -> None:
        contents = self._get_expected_contents(sandbox_id).after_flush()
        with (
            self._track_transition(sandbox_id, contents, SandboxState.RUNNING),
            self._track_sandbox_creation(contents) as new_sandboxes,
        ):
            parent = self._connect_to_sandbox(sandbox_id)
            child_count = self._random.randint(1, 2)
            for child in parent.fork(count=child_count, timeout=_SANDBOX_TIMEOUT_SECONDS):
                if isinstance(child, Exception):
                    raise child
                new_sandboxes.append(child)

    def _pause_sandbox(self, sandbox_id: str) -> None:
        contents = self._get_expected_contents(sandbox_id).after_flush()
        with self._track_transition(sandbox_id, contents, SandboxState.PAUSED_WITH_MEMORY):
            self._http.post(f"/sandboxes/{sandbox_id}/pause").raise_for_status()

    def _pause_without_memory(self, sandbox_id: str) -> None:
        contents = self._get_expected_contents(sandbox_id).after_flush().after_boot()
        with self._track_transition(sandbox_id, contents, SandboxState.PAUSED_WITHOUT_MEMORY):
            response = self._http.post(f"/sandboxes/{sandbox_id}/pause", json={"memory": False})
            response.raise_for_status()

    def _resume_sandbox(self, sandbox_id: str) -> None:
        model = self._models_by_id[sandbox_id]
        self._models_by_id[sandbox_id] = SandboxModel(
            model.possible_contents, model.possible_states | {SandboxState.RUNNING}
        )
        self._verify_contents(sandbox_id)  # This connects to the sandbox, which resumes it.

    @contextmanager
    def _track_snapshot_creation(self, contents: ExpectedContents) -> Iterator[str]:
        """Yield the name for a new snapshot, which must exist once the block succeeds."""
        name = f"{self._name}-{self._random.randbytes(6).hex()}"
        self._contents_by_snapshot[name] = contents
        self._unconfirmed_snapshot_names.add(name)
        yield name
        self._unconfirmed_snapshot_names.remove(name)

    def _create_snapshot(self, sandbox_id: str) -> None:
        contents = self._get_expected_contents(sandbox_id).after_flush()
        with (
            self._track_transition(sandbox_id, contents, SandboxState.RUNNING),
            self._track_snapshot_creation(contents) as name,
        ):
            Sandbox.create_snapshot(sandbox_id, name=name, retries=0)

    def _build_template(self, _sandbox_id: str) -> None:
        path = f"{DISK_DIRECTORY}/0"
        text = self._random.randbytes(8).hex()
        contents = ExpectedContents({path: FileDigest.from_bytes(text.encode())})
        with self._track_snapshot_creation(contents) as name:
            template = Template().from_template("base").run_cmd(f"printf {text} > {path}")
            Template.build(template, name, cpu_count=1, memory_mb=512, retries=0)

    def _roll_back_sandbox(self, sandbox_id: str) -> None:
        name = self._random.choice(list(self._contents_by_snapshot))
        is_running = self._is_running(sandbox_id)
        state = SandboxState.RUNNING if is_running else SandboxState.PAUSED_WITH_MEMORY
        with self._track_transition(sandbox_id, self._contents_by_snapshot[name], state):
            url = f"/sandboxes/{sandbox_id}/rollback"
            self._http.post(url, json={"snapshotID": name}).raise_for_status()
        if is_running:
            self._verify_contents(sandbox_id)

    def _delete_snapshot(self, _sandbox_id: str = "") -> None:
        name = self._random.choice(list(self._contents_by_snapshot))
        self._unconfirmed_snapshot_names.add(name)
        response = self._http.delete(f"/templates/{name}")
        is_in_use = (
            response.is_client_error
            and response.json().get("error_code") == ErrorCode.TEMPLATE_IN_USE
        )
        if not is_in_use:
            response.raise_for_status()
            del self._contents_by_snapshot[name]
        self._unconfirmed_snapshot_names.remove(name)

    def _kill_sandbox(self, sandbox_id: str) -> None:
        contents = self._models_by_id[sandbox_id].possible_contents[0]
        with self._track_transition(sandbox_id, contents, SandboxState.DELETED):
            self._http.delete(f"/sandboxes/{sandbox_id}").raise_for_status()

    def _expire_sandbox(self, sandbox_id: str) -> None:
        # The node reports an expiry before it is durable, so the model stops expecting any files.
        self._models_by_id[sandbox_id] = SandboxModel(
            (ExpectedContents(),), frozenset([SandboxState.RUNNING, SandboxState.DELETED])
        )
        Sandbox.set_timeout(sandbox_id, 0, retries=0)
        wait_until(
            lambda: self._http.get(f"/sandboxes/{sandbox_id}").status_code == 404,
            _POLL_TIMEOUT_SECONDS,
        )
        self._expired_sandbox_ids.add(sandbox_id)
        del self._models_by_id[sandbox_id]

    def _trigger_kernel_panic(self, sandbox_id: str) -> None:
        sandbox = self._connect_to_sandbox(sandbox_id)
        contents = self._get_expected_contents(sandbox_id).after_boot()
        with self._track_transition(sandbox_id, contents, SandboxState.PAUSED_WITHOUT_MEMORY):
            with suppress(SandboxException):
                sandbox.commands.run("echo c > /proc/sysrq-trigger", user="root")
            self._require_failure(sandbox_id, "guest_panic", "paused")

    def _reboot_guest(self, sandbox_id: str) -> None:
        sandbox = self._connect_to_sandbox(sandbox_id)
        contents = self._get_expected_contents(sandbox_id).after_flush().after_boot()
        with self._track_transition(sandbox_id, contents, SandboxState.RUNNING):
            with suppress(SandboxException):
                sandbox.commands.run("reboot", user="root")
            self._require_failure(sandbox_id, "guest_reboot", "running")
        self._verify_contents(sandbox_id)

    def _require_failure(self, sandbox_id: str, expected_reason: str, expected_state: str) -> None:
        details = self._http.get(f"/sandboxes/{sandbox_id}").raise_for_status().json()
        reason = details.get("lastFailure", {}).get("reason")
        if reason != expected_reason or details["state"] != expected_state:
            raise SandboxException(
                f"expected sandbox {sandbox_id} to be {expected_state} with the failure "
                f"{expected_reason}, but its details are {details}"
            )

    def reconcile_model(self, fault: Fault) -> int:
        """Verify that the model allows the node's state after `fault`, and update the model.

        Returns the number of this client's sandboxes whose VMM has crashed. Raises
        `InvariantViolationError` if the model does not allow the state.
        """
        self._add_unknown_sandboxes()
        crash_count = sum(
            self._reconcile_sandbox(sandbox_id, fault) for sandbox_id in list(self._models_by_id)
        )
        self._reconcile_snapshots(fault)
        return crash_count

    def _add_unknown_sandboxes(self) -> None:
        """Model the sandboxes that exist because a fault interrupted a creation or an expiry."""
        response = self._http.get("/v2/sandboxes", params={"metadata": f"client={self._name}"})
        listed_ids = {sandbox["sandboxID"] for sandbox in response.json()}
        for sandbox_id in sorted(listed_ids - self._models_by_id.keys()):
            if sandbox_id in self._expired_sandbox_ids:
                self._record_running_sandbox(sandbox_id, ExpectedContents())
            elif self._pending_create_contents is not None:
                self._record_running_sandbox(sandbox_id, self._pending_create_contents)
            else:
                raise InvariantViolationError(
                    f"sandbox {sandbox_id} exists, although it was killed or never requested"
                )
        self._pending_create_contents = None

    def _reconcile_sandbox(self, sandbox_id: str, fault: Fault) -> bool:
        """Verify and update one sandbox's model, and return whether its VMM has crashed."""
        model = self._models_by_id[sandbox_id]
        response = self._http.get(f"/sandboxes/{sandbox_id}")
        if response.is_success:
            state = SandboxState(response.json().get("pauseMode", SandboxState.RUNNING))
        else:
            state = SandboxState.DELETED

        allowed_states = model.possible_states
        has_lost_memory = False
        if fault in (Fault.SIGKILL, Fault.POWER_LOSS) and SandboxState.RUNNING in allowed_states:
            # After a crash of the node, a running sandbox is recovered with only its disk.
            allowed_states -= {SandboxState.RUNNING}
            allowed_states |= {SandboxState.PAUSED_WITHOUT_MEMORY}
            has_lost_memory = state is SandboxState.PAUSED_WITHOUT_MEMORY
        crash_time = self._find_new_crash_time(response) if fault is Fault.VMM_KILL else None
        if crash_time:
            self._seen_crash_times.add(crash_time)
            has_lost_memory = True
        elif state not in allowed_states:
            raise InvariantViolationError(
                f"after the fault {fault}, sandbox {sandbox_id} has the state {state}; expected "
                f"one of {sorted(map(str, allowed_states))}"
            )

        candidates = model.possible_contents
        if has_lost_memory:
            candidates = tuple(contents.after_boot() for contents in candidates)
        self._models_by_id[sandbox_id] = SandboxModel(candidates, frozenset([state]))
        may_have_changed = model.possible_states != {state} or len(candidates) > 1
        if state is SandboxState.DELETED:
            del self._models_by_id[sandbox_id]
        elif state is SandboxState.RUNNING or may_have_changed:
            self._resume_sandbox(sandbox_id)
        return bool(crash_time)

    def _reconcile_snapshots(self, fault: Fault) -> None:
        for name in list(self._contents_by_snapshot):
            if self._wait_for_build_status(name) == "ready":
                continue
            if name not in self._unconfirmed_snapshot_names:
                raise InvariantViolationError(f"after the fault {fault}, snapshot {name} is lost")
            self._http.delete(f"/templates/{name}")
            del self._contents_by_snapshot[name]
        self._unconfirmed_snapshot_names.clear()

    def _wait_for_build_status(self, template_name: str) -> object:
        """Return the template's build status once it is not `building`, or None if it is absent."""

        def fetch_build_status() -> object:
            return self._http.get(f"/v2/templates/{template_name}").json().get("buildStatus")

        wait_until(lambda: fetch_build_status() != "building", _POLL_TIMEOUT_SECONDS)
        return fetch_build_status()

    def verify_all_resources(self) -> None:
        """Resume every sandbox, create a sandbox from every snapshot, and verify their files."""
        for sandbox_id in self._models_by_id:
            self._resume_sandbox(sandbox_id)
        for name, contents in self._contents_by_snapshot.items():
            with self._track_sandbox_creation(contents) as new_sandboxes:
                sandbox = Sandbox.create(
                    name, timeout=_SANDBOX_TIMEOUT_SECONDS, metadata={"client": self._name}
                )
                new_sandboxes.append(sandbox)

    def verify_and_delete_resources(self) -> None:
        """Verify all sandboxes and snapshots of this client, and then delete them."""
        self.verify_all_resources()
        for sandbox_id in list(self._models_by_id):
            self._kill_sandbox(sandbox_id)
        while self._contents_by_snapshot:
            self._delete_snapshot()
