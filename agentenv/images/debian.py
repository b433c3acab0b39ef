"""Extracts and installs Debian packages, for the boot artifacts and the `base` template."""

from pathlib import Path

from agentenv.addresses import GATEWAY_ADDRESS
from agentenv.guest.boot import HOSTNAME
from agentenv.images.host_commands import ProgressCallback, run_host_command

SUITE = "trixie"
PYTHON_VERSION = "3.13"
"""The version of Python in `SUITE`, which runs the guest agent."""
KEYRING_PATH = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

BOOT_PACKAGES = f"""
    linux-image-cloud-amd64 python{PYTHON_VERSION}-minimal libpython{PYTHON_VERSION}-stdlib
    busybox-static bash-static ca-certificates curl iproute2 procps
"""
BASE_PACKAGES = """
    python3 python-is-python3 python3-pip python3-venv python3-dev nodejs npm gcc g++ make libc6-dev
    git gh curl ca-certificates sudo jq less socat iproute2 iputils-ping procps netbase
    openssh-client xz-utils unzip
"""

# This script replaces Debian's /etc/profile, which forks and overwrites PATH, because the SDK runs
# every command in a login shell.
BASE_SETUP_SCRIPT = rf"""
    useradd --create-home --shell /bin/bash --groups sudo user
    chmod 755 /home/user
    passwd --quiet --delete user
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
    echo {HOSTNAME} > /etc/hostname
    printf '127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n' > /etc/hosts
    rm -f /etc/resolv.conf /usr/lib/python3*/EXTERNALLY-MANAGED
    echo 'nameserver {GATEWAY_ADDRESS}' > /etc/resolv.conf
    mkdir /code
    chmod -R a+rwX /code /usr/local
    cat > /etc/profile <<'EOF'
export SHELL=/bin/bash
[ -z "$PS1" ] || PS1='\w \$ '
for script in /etc/profile.d/*.sh; do [ ! -r "$script" ] || . "$script"; done
unset script
EOF
    cat > /etc/skel/.profile <<'EOF'
[ ! -f ~/.bashrc ] || . ~/.bashrc
[ ! -d ~/.local/bin ] || PATH=~/.local/bin:$PATH
EOF
    : > /etc/skel/.bashrc
    rm /etc/skel/.bash_logout /home/user/.bash_logout
    for home in /root /home/user; do cp /etc/skel/.profile /etc/skel/.bashrc $home; done
"""

# This is a hook because the equivalent --dpkgopt makes mmdebstrap run the host's Python.
_EXCLUDE_DOCS_AND_LOCALES_OPTION = """--extract-hook=for name in man locale info; do
    echo "path-exclude=/usr/share/$name/*" >> "$1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"
    rm -rf "$1/usr/share/$name"/*
done"""


async def _run_mmdebstrap(
    target: Path, packages: str, mirror: str, report_progress: ProgressCallback, *options: str
) -> None:
    await run_host_command(
        "mmdebstrap",
        "--mode=root",
        "--architectures=amd64",
        "--verbose",
        f"--keyring={KEYRING_PATH}",
        "--include=" + ",".join(packages.split()),
        *options,
        SUITE,
        target,
        *([mirror] if mirror else []),
        report_progress=report_progress,
        TMPDIR=str(target.parent),
    )


async def extract_packages(
    target: Path, packages: str, mirror: str, report_progress: ProgressCallback
) -> None:
    """Extract `packages` and their dependencies into the directory or tar archive `target`."""
    await _run_mmdebstrap(target, packages, mirror, report_progress, "--variant=extract")


async def install_base_system(
    root_directory: Path, mirror: str, report_progress: ProgressCallback
) -> None:
    """Install `BASE_PACKAGES` into `root_directory`, and run `BASE_SETUP_SCRIPT` in it."""
    await _run_mmdebstrap(
        root_directory,
        BASE_PACKAGES,
        mirror,
        report_progress,
        "--variant=minbase",
        _EXCLUDE_DOCS_AND_LOCALES_OPTION,
    )
    await run_host_command("chroot", root_directory, "/bin/sh", "-ec", BASE_SETUP_SCRIPT)
