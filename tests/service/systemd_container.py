"""A container in which to test the single binary: a minimal Debian that systemd boots.

The container shares the tests' network namespace, which has no external route. Its root is an
overlay that is discarded afterward.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from agentenv import host_checks
from agentenv.images import debian, qemu
from tools.testbed import harness, process_stats

SERVICE_STATE_PATH = "/var/lib/agentenv"

_MMDEBSTRAP_COMMAND = (
    *"unshare --mount mmdebstrap --quiet --mode=root".split(),
    f"--keyring={debian.KEYRING_PATH}",
)
_UNSHARE_COMMAND = "setpriv --pdeathsig KILL unshare --mount --pid --ipc --uts --kill-child".split()
# TMPDIR is set because the container's /tmp is noexec, as on many hardened hosts.
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin", "TMPDIR": "/var/tmp"}

# The container shares the host's kernel, so the kernel's settings are mounted read-only, and
# journald is the only one of systemd's own units that starts. With ublk, the host's /dev is
# mounted, because ublk devices are created and removed at run time.
_BOOT_SCRIPT = """
    rootfs=$1 work_directory=$2 cgroup=$3; shift 3
    cd "$work_directory"; mkdir upper scratch root
    mount -t overlay -o "lowerdir=$rootfs,upperdir=upper,workdir=scratch" overlay root; cd root
    while [ $# != 0 ]; do mkdir -p ".$2"; mount --bind "$1" ".$2"; shift 2; done
    rm -r etc/systemd/system/* lib/systemd/system/*.wants
    ln -s /dev/null etc/systemd/system/modprobe@.service
    echo 127.0.0.1 localhost > etc/hosts; : > etc/resolv.conf
    mkdir etc/systemd/system/sysinit.target.wants
    ln -s /lib/systemd/system/systemd-journald.service etc/systemd/system/sysinit.target.wants
    mount -t proc proc proc
    mount --bind proc/sys/net proc/sys/net; mount --rbind proc/sys proc/sys
    mount -o remount,bind,ro proc/sys
    mount -t sysfs -o ro sys sys
    mount -t tmpfs -o mode=755 dev dev; mkdir dev/net dev/pts
    mount -t devpts -o newinstance pts dev/pts; mknod dev/ptmx c 5 2
    for name in null zero full random urandom tty fuse net/tun loop-control kvm ublk-control; do
        [ ! -e /dev/$name ] || cp -a /dev/$name dev/$name
    done
    for minor in $(seq 0 63); do mknod dev/loop$minor b 7 $minor; done
    if [ -e /dev/ublk-control ]; then mount --rbind /dev dev; fi
    mount -t tmpfs -o noexec tmp tmp
    echo 0 > "$cgroup/cgroup.procs"
    pivot_root . .; umount -l .; cd /
    exec unshare --cgroup sh -ec 'mount -t cgroup2 cgroup /sys/fs/cgroup
        exec setpriv --bounding-set -sys_time,-sys_module,-sys_boot,-syslog \
            env -i container=test /lib/systemd/systemd --unit=multi-user.target'
"""
# This writes APT's Packages and Release files for the current directory. $0 is the suite.
_WRITE_MIRROR_INDEX_SCRIPT = """
    for file in *.deb; do
        name=$(echo $file | tr % _); [ -e $name ] || mv $file $name; dpkg-deb --field $name
        printf 'Filename: ./%s\nSize: %s\nSHA256: %.64s\n\n' \
            $name $(stat -c %s $name) "$(sha256sum $name)"
    done > Packages
    printf 'Codename: %s\nDate: %s\nSHA256:\n %.64s %s Packages\n' \
        $0 "$(date -Ru)" "$(sha256sum Packages)" $(stat -c %s Packages) > Release
"""


def build_minimal_rootfs():
    """Return a cached root with systemd, CA certificates and the packages that `doctor` requires.

    The first call needs network access.
    """
    packages = ",".join(
        ["systemd", "debian-archive-keyring", "ca-certificates", *host_checks.REQUIRED_PACKAGES]
    )
    digest = hashlib.sha256(packages.encode()).hexdigest()[:8]
    rootfs = harness.CACHE_DIRECTORY / f"server-{debian.SUITE}-{digest}"
    if not rootfs.exists():
        with tempfile.TemporaryDirectory(dir=harness.CACHE_DIRECTORY) as work_directory:
            partial_rootfs = Path(work_directory, "root")
            command = [*_MMDEBSTRAP_COMMAND, "--variant=minbase", f"--include={packages}"]
            subprocess.run([*command, debian.SUITE, partial_rootfs], check=True)
            partial_rootfs.rename(rootfs)
    return rootfs


def build_debian_mirror():
    """Return a cached APT repository with every package that setup installs.

    The first call needs network access.
    """
    mirror_directory = harness.CACHE_DIRECTORY / f"mirror-{debian.SUITE}"
    if (mirror_directory / "Release").exists():
        return mirror_directory
    shutil.rmtree(mirror_directory, ignore_errors=True)
    mirror_directory.mkdir()
    packages = (
        f"?essential ?priority(required) apt {debian.BOOT_PACKAGES} {debian.BASE_PACKAGES} "
        f"{qemu.QEMU_PACKAGES}"
    ).split()
    command = [
        *_MMDEBSTRAP_COMMAND,
        "--variant=extract",
        f"--extract-hook=sync-out /var/cache/apt/archives {mirror_directory}",
        *(f"--include={package}" for package in packages),
    ]
    subprocess.run([*command, debian.SUITE, os.devnull], check=True)
    subprocess.run(
        ["sh", "-ec", _WRITE_MIRROR_INDEX_SCRIPT, debian.SUITE], cwd=mirror_directory, check=True
    )
    return mirror_directory


class SystemdContainer:
    """Runs shell scripts in a booted container, and inspects its `agentenv` service."""

    def __init__(self, init_pid):
        self._nsenter_command = ["nsenter", "--all", f"--target={init_pid}"]
        self._init_pid = init_pid

    def spawn_script(self, script, **popen_options):
        """Start `script` in the container's namespaces, and return its `Popen`."""
        command = [*self._nsenter_command, "sh", "-ec", script]
        return subprocess.Popen(command, env=_ENVIRONMENT, text=True, **popen_options)

    def run_script_unchecked(self, script):
        """Return the exit code of `script`, and its combined stdout and stderr."""
        with self.spawn_script(script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            output, _ = process.communicate()
        return process.returncode, output.strip()

    def run_script(self, script):
        """Assert that `script` succeeds, and return its combined stdout and stderr."""
        exit_code, output = self.run_script_unchecked(script)
        assert exit_code == 0, output
        return output

    def get_service_property(self, name):
        return self.run_script(f"systemctl show --value --property={name} agentenv.service")

    def write_file(self, path, text):
        self.run_script(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} > {path}")

    def override_service(self, *directives):
        """Replace the service's drop-in file with `directives`."""
        path = "/etc/systemd/system/agentenv.service.d/override.conf"
        self.write_file(path, "\n".join(["[Service]", *directives]))
        self.run_script("systemctl daemon-reload")

    def remove_python(self):
        """Delete Python, which is installed as a dependency of the mmdebstrap package."""
        self.run_script("rm -r /usr/bin/python3* /usr/lib/python3*")

    def get_sdk_environment(self):
        """Return the variables that `agentenv env` prints in the container."""
        tokens = shlex.split(self.run_script("/srv/agentenv env"))
        return dict(token.split("=", 1) for token in tokens if token != "export")

    def find_pids(self, process_name):
        """Return the host PIDs of the processes named `process_name`, parents before children."""
        return [
            pid
            for pid in process_stats.list_descendants(self._init_pid)
            if process_stats.read_process_name(pid) == process_name
        ]

    def read_journal(self):
        return self.run_script("journalctl --no-pager --output=short-precise")


@contextmanager
def _open_temporary_cgroup():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    cgroup_root = next(path for _, path, fs_type, *_ in mounts if fs_type == "cgroup2")
    cgroup = Path(tempfile.mkdtemp(prefix="agentenv-test-", dir=cgroup_root))

    def try_remove_cgroup():
        with suppress(OSError):
            for directory, *_ in os.walk(cgroup, topdown=False):
                os.rmdir(directory)
        return not cgroup.exists()

    try:
        cgroup.chmod(0o755)
        yield cgroup
    finally:
        harness.wait_until(try_remove_cgroup)


def _wait_for_boot(unshare_pid):
    children_path = Path(f"/proc/{unshare_pid}/task/{unshare_pid}/children")
    harness.wait_until(children_path.read_text)
    init_pid = int(children_path.read_text())
    harness.wait_until(lambda: Path(f"/proc/{init_pid}/comm").read_text() == "systemd\n")
    container = SystemdContainer(init_pid)
    harness.wait_until(
        lambda: container.run_script_unchecked("systemctl is-active multi-user.target")[0] == 0,
        timeout_seconds=120,
    )
    return container


@contextmanager
def open_systemd_container(rootfs, bind_mounts, scratch_directory=harness.CACHE_DIRECTORY):
    """Boot `rootfs`. `bind_mounts` maps host directories to their paths in the container."""
    mount_arguments = [path for paths in bind_mounts.items() for path in paths]
    with (
        tempfile.TemporaryDirectory(dir=scratch_directory) as work_directory,
        _open_temporary_cgroup() as cgroup,
    ):
        script_arguments = [rootfs, work_directory, cgroup, *mount_arguments]
        command = [*_UNSHARE_COMMAND, "sh", "-ec", _BOOT_SCRIPT, "sh", *script_arguments]
        with subprocess.Popen(command, env=_ENVIRONMENT, stdin=subprocess.DEVNULL) as process:
            try:
                container = _wait_for_boot(process.pid)
                try:
                    yield container
                finally:
                    print(container.read_journal())  # pytest shows this if the test fails.
            finally:
                process.kill()
