"""A sandbox's states, and every legal transition between them.

A sandbox runs one operation at a time, so an operation never starts in a transient state: one that
is submitted during a pause waits, and starts in `PAUSED`. An `OperationType` entry in `TRANSITIONS`
only determines whether the operation may start. `SandboxEvent` entries record its effects, so an
operation that fails leaves the state unchanged. Only `KILLED` and `MIGRATED` bypass the queue.
"""

from enum import Enum, StrEnum, auto

from agentenv.errors import AgentEnvError, ConflictError, ErrorCode, NotFoundError, RestartingError
from agentenv.sandbox.vm.disconnect import DisconnectReason


class SandboxStatus(StrEnum):
    """The state that clients see."""

    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


class SandboxState(Enum):
    """The internal state of a sandbox, which is finer-grained than its `status`."""

    CREATING = auto()
    RUNNING = auto()
    PAUSING = auto()
    PAUSED = auto()
    SUSPENDED = auto()
    """The sandbox is saved for a restart or a migration, after which it resumes automatically."""
    RECOVERING = auto()
    """The VM has failed. The disk is being saved, and is booted again if the guest rebooted."""
    RUNNING_AT_SHUTDOWN = auto()
    """The node is stopping, and clients see the sandbox as running."""
    PAUSED_AT_SHUTDOWN = auto()
    """The node is stopping, and the sandbox is paused."""
    KILLED = auto()
    MIGRATED = auto()
    """Another node owns the sandbox."""

    @property
    def status(self) -> SandboxStatus:
        """The status that clients see in this state."""
        match self:
            case SandboxState.CREATING | SandboxState.PAUSED | SandboxState.PAUSED_AT_SHUTDOWN:
                return SandboxStatus.PAUSED
            case SandboxState.KILLED | SandboxState.MIGRATED:
                return SandboxStatus.ENDED
            case _:
                return SandboxStatus.RUNNING


class OperationType(Enum):
    """The type of an operation in a sandbox's operation queue."""

    CONNECT = auto()
    SET_TIMEOUT = auto()
    CAPTURE = auto()
    PAUSE = auto()
    SUSPEND = auto()
    RESUME = auto()
    AUTO_RESUME = auto()
    ROLL_BACK = auto()
    SET_NETWORK = auto()
    SET_RETENTION = auto()
    OFFER = auto()
    MIGRATE = auto()
    RETRACT = auto()
    INSPECT = auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class SandboxEvent(Enum):
    """An occurrence that may change the state. Unlike an operation, it is never rejected."""

    VM_STARTED = auto()
    VM_FAILED = auto()
    VM_UNAVAILABLE = auto()
    """The VM has stopped or could not be launched, and no other VM will replace it."""
    PAUSE_STARTED = auto()
    PAUSE_FAILED = auto()
    PAUSE_COMMITTED = auto()
    SUSPEND_COMMITTED = auto()
    NODE_STOPPING = auto()
    KILLED = auto()
    MIGRATED = auto()


type _TransitionRow = dict[OperationType | SandboxEvent, SandboxState | type[AgentEnvError]]


def _build_transition_row(
    default_outcome: SandboxState | type[AgentEnvError] | None,
    transitions: _TransitionRow | None = None,
) -> _TransitionRow:
    """Return a row in which operations that `transitions` omits lead to `default_outcome`.

    `default_outcome` is None for a transient state, in which no operation starts.
    """
    operations: _TransitionRow = (
        dict.fromkeys(OperationType, default_outcome) if default_outcome else {}
    )
    terminations: _TransitionRow = {
        SandboxEvent.KILLED: SandboxState.KILLED,
        SandboxEvent.MIGRATED: SandboxState.MIGRATED,
    }
    return operations | terminations | (transitions or {})


TRANSITIONS: dict[SandboxState, _TransitionRow] = {
    SandboxState.CREATING: _build_transition_row(
        None, {SandboxEvent.VM_STARTED: SandboxState.RUNNING}
    ),
    SandboxState.RUNNING: _build_transition_row(
        SandboxState.RUNNING,
        {
            OperationType.RESUME: ConflictError,
            SandboxEvent.VM_STARTED: SandboxState.RUNNING,  # A rollback has replaced the VM.
            SandboxEvent.VM_FAILED: SandboxState.RECOVERING,
            SandboxEvent.VM_UNAVAILABLE: SandboxState.PAUSED,
            SandboxEvent.PAUSE_STARTED: SandboxState.PAUSING,
            SandboxEvent.NODE_STOPPING: SandboxState.RUNNING_AT_SHUTDOWN,
        },
    ),
    SandboxState.PAUSING: _build_transition_row(
        None,
        {
            SandboxEvent.PAUSE_FAILED: SandboxState.RUNNING,
            SandboxEvent.PAUSE_COMMITTED: SandboxState.PAUSED,
            SandboxEvent.SUSPEND_COMMITTED: SandboxState.SUSPENDED,
        },
    ),
    SandboxState.PAUSED: _build_transition_row(
        SandboxState.PAUSED,
        {
            OperationType.SET_TIMEOUT: NotFoundError,
            OperationType.CAPTURE: ConflictError,
            OperationType.PAUSE: ConflictError,
            OperationType.SET_NETWORK: ConflictError,
            SandboxEvent.VM_STARTED: SandboxState.RUNNING,
            SandboxEvent.NODE_STOPPING: SandboxState.PAUSED_AT_SHUTDOWN,
        },
    ),
    SandboxState.SUSPENDED: _build_transition_row(
        RestartingError,
        {
            SandboxEvent.VM_STARTED: SandboxState.RUNNING,
            SandboxEvent.VM_UNAVAILABLE: SandboxState.PAUSED,
            SandboxEvent.NODE_STOPPING: SandboxState.RUNNING_AT_SHUTDOWN,
        },
    ),
    SandboxState.RECOVERING: _build_transition_row(
        RestartingError,
        {
            SandboxEvent.VM_STARTED: SandboxState.RUNNING,
            SandboxEvent.VM_FAILED: SandboxState.RECOVERING,  # A recovery that raised is retried.
            SandboxEvent.VM_UNAVAILABLE: SandboxState.PAUSED,
            SandboxEvent.NODE_STOPPING: SandboxState.RUNNING_AT_SHUTDOWN,
        },
    ),
    SandboxState.RUNNING_AT_SHUTDOWN: _build_transition_row(
        RestartingError,
        {  # A sandbox that could not be saved still has its VM.
            SandboxEvent.VM_STARTED: SandboxState.RUNNING_AT_SHUTDOWN,
            SandboxEvent.VM_FAILED: SandboxState.RUNNING_AT_SHUTDOWN,
            SandboxEvent.VM_UNAVAILABLE: SandboxState.PAUSED_AT_SHUTDOWN,
        },
    ),
    SandboxState.PAUSED_AT_SHUTDOWN: _build_transition_row(RestartingError),
    # A cancelled operation may still report events while it unwinds.
    SandboxState.KILLED: _build_transition_row(
        NotFoundError, dict.fromkeys(SandboxEvent, SandboxState.KILLED)
    ),
    SandboxState.MIGRATED: _build_transition_row(
        NotFoundError, dict.fromkeys(SandboxEvent, SandboxState.MIGRATED)
    ),
}


def create_not_found_error(sandbox_id: str) -> NotFoundError:
    """Return the error for an unknown sandbox. E2B's clients match its message."""
    return NotFoundError(f"sandbox '{sandbox_id}' not found")


def get_next_state(
    state: SandboxState, trigger: OperationType | SandboxEvent, sandbox_id: str
) -> SandboxState:
    """Return the state that `trigger` leads to from `state`.

    Raises:
        AgentEnvError: `trigger` is an operation that `state` does not allow.
        KeyError: The table has no such transition, which is a bug in the caller.
    """
    outcome = TRANSITIONS[state][trigger]
    if isinstance(outcome, SandboxState):
        return outcome
    if outcome is RestartingError:
        raise DisconnectReason.NODE_RESTARTING.create_error()
    if state.status is SandboxStatus.ENDED:
        raise create_not_found_error(sandbox_id)
    error_code = ErrorCode.SANDBOX_PAUSED if state is SandboxState.PAUSED else None
    raise outcome(f"sandbox '{sandbox_id}' is {state.status}", error_code=error_code)
