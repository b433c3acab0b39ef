"""The validated inputs of a template build: its base, its steps and its resources."""

import re
from typing import Annotated

from attrs import field, frozen

from agentenv.errors import InvalidArgumentError
from agentenv.images.credentials import RegistryCredentials
from agentenv.storage.formats.manifest import MAX_DISK_MB, VmSize
from agentenv.validation import json_key, make_range_validator

MAX_STEPS = 1000
DEFAULT_VM_SIZE = VmSize(2, 1024)

_ARGUMENT_COUNTS_BY_STEP_TYPE = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1,)}


@frozen
class BuildStep:
    """One instruction of a build, in E2B's format. `type` determines the meaning of `args`.

    - RUN: a command, and optionally a user.
    - COPY: a source pattern and a target path, and optionally an owner and an octal mode.
    - WORKDIR: a path.
    - USER: a user name or ID.
    - ENV and ARG: alternating names and values.
    """

    type: Annotated[str, json_key("type")]
    args: Annotated[tuple[str, ...], json_key("args")] = ()
    files_hash: Annotated[str | None, json_key("filesHash")] = None
    """The name of the uploaded archive that a COPY step reads."""
    ignore_cache: Annotated[bool, json_key("force")] = field(default=False, repr=False, eq=False)
    """Whether this step and all later steps ignore the build cache."""
    # The node ignores the next three options. The client applies them when it uploads the archive,
    # and the node detects the archive's compression.
    force_upload: Annotated[bool, json_key("forceUpload")] = field(
        default=False, repr=False, eq=False
    )
    resolve_symlinks: Annotated[bool, json_key("resolveSymlinks")] = field(
        default=False, repr=False, eq=False
    )
    gzip: Annotated[bool, json_key("gzip")] = field(default=True, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        if "\0" in "".join(self.args):
            raise InvalidArgumentError(f"args of {self.type:.100} must not contain a NUL character")
        if self.type in ("ENV", "ARG"):
            if len(self.args) % 2 or not all(name and "=" not in name for name in self.args[::2]):
                raise InvalidArgumentError(
                    f"args of {self.type} must be pairs of a name and a value, and a name must "
                    "not be empty or contain '='"
                )
        elif self.type not in _ARGUMENT_COUNTS_BY_STEP_TYPE:
            raise InvalidArgumentError(f"a step of type {self.type!r:.100} is not supported")
        elif len(self.args) not in _ARGUMENT_COUNTS_BY_STEP_TYPE[self.type]:
            raise InvalidArgumentError(f"{self.type} cannot take {len(self.args)} arguments")
        if self.type == "COPY" and not self.files_hash:
            raise InvalidArgumentError("COPY requires filesHash")
        if self.type == "COPY" and not re.fullmatch("0?[0-7]{0,4}", "".join(self.args[3:])):
            raise InvalidArgumentError(f"COPY's mode must be octal, not {self.args[3]!r:.100}")

    def __str__(self) -> str:
        # The values of ENV and ARG are omitted, because they may be secrets.
        visible_args = self.args[::2] if self.type in ("ENV", "ARG") else self.args
        return " ".join([self.type, *filter(None, visible_args)])


@frozen
class BuildSpec:
    """The instructions for a build. Exactly one of `base_image` and `base_template` is set."""

    base_image: str | None = None
    base_template: str | None = None
    credentials: RegistryCredentials | None = None
    steps: tuple[BuildStep, ...] = ()
    start_command: str | None = None
    ready_command: str | None = None
    ignore_cache: bool = False
    """Whether to look up the tag of `base_image` again, and bypass the build cache."""

    def __attrs_post_init__(self) -> None:
        if bool(self.base_image) == bool(self.base_template):
            raise InvalidArgumentError("a build requires either fromImage or fromTemplate")
        if len(self.steps) > MAX_STEPS:
            raise InvalidArgumentError(
                f"a build can have {MAX_STEPS} steps at most, not {len(self.steps)}"
            )


@frozen
class ResourceSpec:
    """The default and maximum VM size of a template, and its minimum free disk space."""

    cpu_count: Annotated[int, json_key("cpuCount")] = field(
        default=DEFAULT_VM_SIZE.cpus, validator=make_range_validator(1, 32)
    )
    memory_mb: Annotated[int, json_key("memoryMB")] = field(
        default=DEFAULT_VM_SIZE.memory_mb, validator=make_range_validator(256, 1 << 18)
    )
    max_cpu_count: Annotated[int | None, json_key("maxCpuCount")] = field(
        default=None, validator=make_range_validator(1, 32)
    )
    max_memory_mb: Annotated[int | None, json_key("maxMemoryMB")] = field(
        default=None, validator=make_range_validator(256, 1 << 18)
    )
    min_free_disk_mb: Annotated[int, json_key("minFreeDiskMb")] = field(
        default=0, validator=make_range_validator(0, MAX_DISK_MB // 2)
    )

    def __attrs_post_init__(self) -> None:
        if self.max_size.cpus < self.cpu_count or self.max_size.memory_mb < self.memory_mb:
            raise InvalidArgumentError(
                f"maxCpuCount={self.max_size.cpus} and maxMemoryMB={self.max_size.memory_mb} "
                f"cannot be below cpuCount={self.cpu_count} and memoryMB={self.memory_mb}"
            )

    @property
    def size(self) -> VmSize:
        """The default VM size."""
        return VmSize(self.cpu_count, self.memory_mb)

    @property
    def max_size(self) -> VmSize:
        """The maximum VM size. An unset maximum equals the default."""
        return VmSize(self.max_cpu_count or self.cpu_count, self.max_memory_mb or self.memory_mb)
