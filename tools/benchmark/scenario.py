"""The guest workloads that are saved and forked, on the node and on the baselines alike."""

from attrs import frozen

FORK_COUNT = 16


@frozen
class MemoryScenario:
    """A guest with one idle process that has written `allocated_mb` MiB of memory."""

    name: str
    allocated_mb: int

    @property
    def command(self) -> str:
        """The shell command that starts the process, and exits once the memory is allocated."""
        program = (
            f"import os, signal; data = os.urandom(1 << 20) * {self.allocated_mb};"
            " print(flush=True); signal.pause()"
        )
        return f"read < <(exec python3 -c '{program}' 2>/dev/null)"


SMALL_SCENARIO = MemoryScenario("small", allocated_mb=1)
LARGE_SCENARIO = MemoryScenario("large", allocated_mb=200)
