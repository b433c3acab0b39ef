"""Support for running as a single binary that PyInstaller built.

PyInstaller's loader unpacks the libraries into a temporary directory, and runs the program as its
child. It forwards signals, and removes the directory afterwards, unless it is killed.
`sys.executable` is the single binary, and not the Python executable inside it.
"""

import atexit
import fcntl
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from agentenv.linux.libc import syscall

_unpack_path: str | None = getattr(sys, "_MEIPASS", None)
BUNDLE_DIRECTORY = Path(_unpack_path) if _unpack_path else None
"""The directory of the unpacked files, or None if the program does not run as the binary."""

_LIBRARY_PATH_VARIABLE = "LD_LIBRARY_PATH"
_CA_BUNDLE_PATHS = "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"
_SYS_PRCTL = 157
_PR_SET_PDEATHSIG = 1


def build_module_command(module: str) -> list[str]:
    """Return the command that runs `module`, a module of this package, as a program."""
    if BUNDLE_DIRECTORY:  # As a child of this process, the binary reuses the unpacked files.
        return ["env", f"{_LIBRARY_PATH_VARIABLE}={BUNDLE_DIRECTORY}", sys.executable, "-m", module]
    return [sys.executable, "-P", "-X", "utf8", "-m", module]


def initialize_bundle(bundle_directory: Path) -> None:
    """Prepare the process after PyInstaller's loader has started it.

    If the arguments are `-m MODULE`, run that module as Python would, and exit.
    """
    # Host programs must not load the bundled libraries. This process has already read the variable.
    os.environ.pop(_LIBRARY_PATH_VARIABLE, None)
    if original_library_path := os.environ.pop(f"{_LIBRARY_PATH_VARIABLE}_ORIG", None):
        os.environ[_LIBRARY_PATH_VARIABLE] = original_library_path
    _use_system_openssl_files()
    match sys.argv[1:]:
        case ["-m", "pip", *_]:
            if not (pip_path := shutil.which("pip3")):
                sys.exit("agentenv: pip3 is not in PATH; run `apt-get install python3-pip`")
            os.execv(pip_path, [pip_path, *sys.argv[3:]])
        case ["-m", module, *_] if module.startswith("agentenv."):
            del sys.argv[1:3]
            runpy.run_module(module, run_name="__main__")
            sys.exit()
    _spawn_cleanup_process(bundle_directory)
    _set_parent_death_signal()


def _use_system_openssl_files() -> None:
    """Make the bundled OpenSSL use this host's CA certificates and configuration.

    Its default paths are those of the build host's Python installation.
    """
    if ca_bundle := next(filter(os.path.exists, _CA_BUNDLE_PATHS), None):
        os.environ.setdefault("SSL_CERT_FILE", ca_bundle)
    os.environ.setdefault("SSL_CERT_DIR", "/etc/ssl/certs")
    os.environ.setdefault("OPENSSL_CONF", "/etc/ssl/openssl.cnf")


def _spawn_cleanup_process(directory: Path) -> None:
    """Start a process that deletes `directory` if this process exits without running `atexit`.

    Until then, a lock prevents systemd-tmpfiles from deleting the directory because of its age.
    """
    fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    read_fd, write_fd = os.pipe()
    # The delay lets a running loader clean up first, because it warns about missing files.
    script = 'read line || { sleep 1; rm -rf -- "$0"; }'
    subprocess.Popen(
        ["/bin/sh", "-c", script, str(directory)],
        stdin=read_fd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(os.write, write_fd, b"\n")


def _set_parent_death_signal() -> None:
    syscall(_SYS_PRCTL, _PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        is_orphan = not Path(f"/proc/{os.getppid()}/exe").samefile(sys.executable)
    except OSError:
        is_orphan = True
    if is_orphan:
        sys.exit("agentenv: the loader process was killed during startup")
