"""The transition table of the sandbox lifecycle."""

import pytest

from agentenv.errors import ConflictError, ErrorCode, NotFoundError, RestartingError
from agentenv.sandbox.state_machine import (
    TRANSITIONS,
    OperationType,
    SandboxEvent,
    SandboxState,
    get_next_state,
)

SANDBOX_ID = "i123"
TRANSIENT_STATES = [SandboxState.CREATING, SandboxState.PAUSING]
FINAL_STATES = [SandboxState.KILLED, SandboxState.MIGRATED]
UNAVAILABLE_STATES = [
    SandboxState.SUSPENDED,
    SandboxState.RECOVERING,
    SandboxState.RUNNING_AT_SHUTDOWN,
    SandboxState.PAUSED_AT_SHUTDOWN,
]
REJECTIONS = {
    (SandboxState.RUNNING, OperationType.RESUME): (ConflictError, None),
    (SandboxState.PAUSED, OperationType.SET_TIMEOUT): (NotFoundError, ErrorCode.SANDBOX_PAUSED),
    (SandboxState.PAUSED, OperationType.CAPTURE): (ConflictError, ErrorCode.SANDBOX_PAUSED),
    (SandboxState.PAUSED, OperationType.PAUSE): (ConflictError, ErrorCode.SANDBOX_PAUSED),
    (SandboxState.PAUSED, OperationType.SET_NETWORK): (ConflictError, ErrorCode.SANDBOX_PAUSED),
}


def apply_events(state, event_names):
    for name in event_names.split():
        state = get_next_state(state, SandboxEvent[name], SANDBOX_ID)
    return state


def test_every_state_is_reachable_from_creating():
    reached_states = {SandboxState.CREATING}
    for _ in SandboxState:
        reached_states |= {
            outcome
            for state in reached_states
            for outcome in TRANSITIONS[state].values()
            if isinstance(outcome, SandboxState)
        }
    assert reached_states == set(SandboxState)


def test_kill_and_move_are_legal_in_every_non_final_state():
    for state in set(SandboxState).difference(FINAL_STATES):
        assert apply_events(state, "KILLED") is SandboxState.KILLED
        assert apply_events(state, "MIGRATED") is SandboxState.MIGRATED


@pytest.mark.parametrize("state", FINAL_STATES)
def test_final_state_ignores_events_and_rejects_operations(state):
    assert {get_next_state(state, event, SANDBOX_ID) for event in SandboxEvent} == {state}
    for operation_type in OperationType:
        with pytest.raises(NotFoundError, match=f"^sandbox '{SANDBOX_ID}' not found$") as raised:
            get_next_state(state, operation_type, SANDBOX_ID)
        assert raised.value.error_code is None


@pytest.mark.parametrize(("state", "operation_type"), REJECTIONS)
def test_rejected_operation_reports_status_and_error_code(state, operation_type):
    expected_type, expected_code = REJECTIONS[state, operation_type]
    with pytest.raises(expected_type, match=f"'{SANDBOX_ID}' is {state.status}$") as raised:
        get_next_state(state, operation_type, SANDBOX_ID)
    assert raised.value.error_code is expected_code


@pytest.mark.parametrize("state", [SandboxState.RUNNING, SandboxState.PAUSED])
def test_starting_allowed_operation_does_not_change_state(state):
    for operation_type in OperationType:
        if (state, operation_type) not in REJECTIONS:
            assert get_next_state(state, operation_type, SANDBOX_ID) is state


@pytest.mark.parametrize("state", UNAVAILABLE_STATES)
def test_unavailable_state_rejects_operations_with_retryable_error(state):
    for operation_type in OperationType:
        with pytest.raises(RestartingError, match="the node is restarting"):
            get_next_state(state, operation_type, SANDBOX_ID)


@pytest.mark.parametrize("state", TRANSIENT_STATES)
def test_transient_state_has_no_operation_transitions(state):
    assert not set(TRANSITIONS[state]) & set(OperationType)


@pytest.mark.parametrize(
    ("event_names", "expected_state"),
    [
        ("PAUSE_STARTED PAUSE_FAILED", SandboxState.RUNNING),
        ("PAUSE_STARTED PAUSE_COMMITTED VM_STARTED", SandboxState.RUNNING),
        ("PAUSE_STARTED PAUSE_COMMITTED NODE_STOPPING", SandboxState.PAUSED_AT_SHUTDOWN),
        ("PAUSE_STARTED SUSPEND_COMMITTED NODE_STOPPING", SandboxState.RUNNING_AT_SHUTDOWN),
        ("PAUSE_STARTED SUSPEND_COMMITTED VM_STARTED", SandboxState.RUNNING),
        ("PAUSE_STARTED SUSPEND_COMMITTED VM_UNAVAILABLE", SandboxState.PAUSED),
        ("VM_FAILED VM_STARTED", SandboxState.RUNNING),
        ("VM_FAILED VM_UNAVAILABLE", SandboxState.PAUSED),
        ("VM_FAILED VM_FAILED VM_UNAVAILABLE", SandboxState.PAUSED),
        ("NODE_STOPPING VM_FAILED VM_UNAVAILABLE", SandboxState.PAUSED_AT_SHUTDOWN),
    ],
)
def test_event_sequence_from_running_reaches_expected_state(event_names, expected_state):
    assert apply_events(SandboxState.RUNNING, event_names) is expected_state


def test_every_state_has_expected_status():
    assert {state.name: state.status for state in SandboxState} == {
        "CREATING": "paused",
        "RUNNING": "running",
        "PAUSING": "running",
        "PAUSED": "paused",
        "SUSPENDED": "running",
        "RECOVERING": "running",
        "RUNNING_AT_SHUTDOWN": "running",
        "PAUSED_AT_SHUTDOWN": "paused",
        "KILLED": "ended",
        "MIGRATED": "ended",
    }
