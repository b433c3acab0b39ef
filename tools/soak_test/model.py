"""The soak test's model of a sandbox: its expected files and its possible states."""

import hashlib
from enum import StrEnum, auto
from typing import NamedTuple, Self

from attrs import Factory, evolve, frozen

MEMORY_DIRECTORY = "/dev/shm"
"""A guest directory whose files are only in RAM."""
DISK_DIRECTORY = "/home/user"


class InvariantViolationError(AssertionError):
    """The node violated a guarantee that must hold even after a fault."""


class Fault(StrEnum):
    """A failure that the soak test injects."""

    VMM_KILL = auto()
    """One random VMM receives SIGKILL."""
    SIGTERM = auto()
    """The node receives SIGTERM."""
    SIGKILL = auto()
    """The node receives SIGKILL."""
    POWER_LOSS = auto()
    """The node receives SIGKILL, and its volume loses all unsynced data."""


class SandboxState(StrEnum):
    """A sandbox's state. The values of the paused states are those of the API's `pauseMode`."""

    RUNNING = "running"
    PAUSED_WITH_MEMORY = "full"
    PAUSED_WITHOUT_MEMORY = "filesystem"
    DELETED = "deleted"


class FileDigest(NamedTuple):
    """The MD5 hash and the size of a file's contents."""

    md5: str
    size_bytes: int

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the digest of a file that contains `data`."""
        return cls(hashlib.md5(data).hexdigest(), len(data))


@frozen
class ExpectedContents:
    """The files that a sandbox or a snapshot must contain."""

    digests_by_path: dict[str, FileDigest] = Factory(dict)
    """The expected files. Any other path may be absent or have any contents."""
    unflushed_paths: frozenset[str] = frozenset()
    """The files that were written after the last flush, which a crash may lose."""

    def without_files(self, *paths: str) -> Self:
        """Return a copy that has no expectation for `paths`."""
        digests_by_path = {
            path: digest for path, digest in self.digests_by_path.items() if path not in paths
        }
        return evolve(self, digests_by_path=digests_by_path)

    def with_file(self, path: str, digest: FileDigest) -> Self:
        """Return the contents after an unflushed write to `path`."""
        return evolve(
            self,
            digests_by_path=self.digests_by_path | {path: digest},
            unflushed_paths=self.unflushed_paths | {path},
        )

    def after_flush(self) -> Self:
        """Return the contents after the guest has synced its disk."""
        return evolve(self, unflushed_paths=frozenset())

    def after_boot(self) -> Self:
        """Return the contents that must survive the loss of the guest's memory."""
        memory_paths = (path for path in self.digests_by_path if path.startswith(MEMORY_DIRECTORY))
        return self.without_files(*self.unflushed_paths, *memory_paths).after_flush()

    def intersection(self, other: Self) -> Self:
        """Return the expectations that hold whether this or `other` is the actual contents."""
        differing_files = self.digests_by_path.items() - other.digests_by_path.items()
        common_contents = self.without_files(*(path for path, _ in differing_files))
        return evolve(common_contents, unflushed_paths=self.unflushed_paths | other.unflushed_paths)


@frozen
class SandboxModel:
    """The possible contents and states of one sandbox.

    There can be several, because an operation that a fault interrupts may or may not take effect.
    """

    possible_contents: tuple[ExpectedContents, ...]
    possible_states: frozenset[SandboxState]

    @classmethod
    def from_state(cls, contents: ExpectedContents, state: SandboxState) -> Self:
        """Return a model in which `contents` and `state` are the only possibility."""
        return cls((contents,), frozenset([state]))

    def union(self, other: Self) -> Self:
        """Return a model with the possibilities of both this model and `other`."""
        return type(self)(
            self.possible_contents + other.possible_contents,
            self.possible_states | other.possible_states,
        )
