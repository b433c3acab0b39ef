"""The interface through which a fleet ensures that a sandbox never runs on two nodes."""

from typing import Protocol

from agentenv.sandbox.record import generate_id


class SandboxOwnership[S](Protocol):
    """Tracks which node owns each sandbox of type `S`. `FleetOwnership` implements it with etcd."""

    def generate_sandbox_id(self) -> str:
        """Return an ID for a sandbox that this node creates."""

    def notify_state_change(self, sandbox: S) -> None:
        """Handle a notification that `sandbox` may have paused or ended."""

    async def retract_offer(self, sandbox: S) -> None:
        """Ensure that no other node can adopt `sandbox`. Raise if that cannot be guaranteed."""

    async def may_exist_elsewhere(self, sandbox_id: str) -> bool:
        """Return whether another node may own the sandbox."""


class StandaloneOwnership:
    """The `SandboxOwnership` of a node that is not in a fleet."""

    def generate_sandbox_id(self) -> str:
        return "i" + generate_id()

    def notify_state_change(self, sandbox: object) -> None:
        pass

    async def retract_offer(self, sandbox: object) -> None:
        pass

    async def may_exist_elsewhere(self, sandbox_id: str) -> bool:
        return False
