"""Workloads that tests run in guests, and helpers that run commands there."""

from agentenv.sandbox.vm import guest_commands

# A Python process whose variables exist only in memory. `run_in_repl` executes code in it.
_REPL_SCRIPT = """
import hashlib, os
os.mkfifo("/tmp/request"); os.mkfifo("/tmp/response")
print("ready", flush=True)
state = {"hashlib": hashlib, "os": os}
while True:
    with open("/tmp/request") as request:
        exec(request.read(), state)
    with open("/tmp/response", "w") as response:
        print(state.pop("result", ""), file=response)
"""


def run_command(sandbox, command, **options):
    """Run `command` in `sandbox`, and return its stripped standard output."""
    return sandbox.commands.run(command, **options).stdout.strip()


def is_command_successful(sandbox, command):
    """Return whether `command` exits with status 0."""
    return run_command(sandbox, f"({command}) > /dev/null 2>&1; echo $?") == "0"


def start_repl(sandbox):
    """Start the Python process that `run_in_repl` uses, and return its PID."""
    sandbox.files.write("repl.py", _REPL_SCRIPT)
    handle = sandbox.commands.run("exec python3 repl.py", background=True, timeout=0)
    assert next(iter(handle))[0].startswith("ready")
    handle.disconnect()
    return handle.pid


def run_in_repl(sandbox, code):
    """Execute `code` in the REPL, and return the value that it assigns to `result`, as text."""
    return run_command(
        sandbox, 'echo "$CODE" > /tmp/request; cat /tmp/response', envs={"CODE": code}
    )


def read_from_disk(sandbox, path):
    """Read `path` with direct I/O, bypassing the guest's page cache."""
    return run_command(sandbox, f"dd if={path} iflag=direct bs=1M status=none")


async def run_in_vm(vm, command):
    return await guest_commands.run_shell_script(vm.channel, command, "root")
