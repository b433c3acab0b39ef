"""A script that checks the service's cgroup delegation with Firecracker and ublk.

It runs in the emulated KVM host, with the arguments ROOTFS and BINARY_DIRECTORY.
"""

import os
import sys
from pathlib import Path

from e2b import Sandbox

from agentenv.linux import cgroups
from tests.service.systemd_container import SERVICE_STATE_PATH, open_systemd_container
from tests.workloads import run_command
from tools.testbed import harness, kvm_host

rootfs, binary_directory = sys.argv[1:]
(cgroups.CGROUP_ROOT / "cgroup.subtree_control").write_text("+cpu +memory +pids")
bind_mounts = {
    binary_directory: "/srv",
    harness.CACHE_DIRECTORY / "home": SERVICE_STATE_PATH,
    kvm_host.FIRECRACKER_DIRECTORY: "/usr/local/sbin",
}
config_text = """
    [vmm]\nkind = "firecracker"\n[disks]\nfront_end = "ublk"\n[pool]\nready = 0\nspares = 0
"""
with open_systemd_container(rootfs, bind_mounts, scratch_directory="/dev/shm") as container:
    container.write_file(f"{SERVICE_STATE_PATH}/config.toml", config_text)
    container.run_script("/srv/agentenv install")
    os.environ.update(container.get_sdk_environment())
    sandbox = Sandbox.create(timeout=3000, request_timeout=300)
    run_command(sandbox, "echo kept > /dev/shm/marker")
    container.run_script("systemctl restart agentenv")
    assert run_command(sandbox, "cat /dev/shm/marker", request_timeout=300) == "kept"
    (vmm_pid,) = container.find_pids("firecracker")
    cgroup_entry = Path(f"/proc/{vmm_pid}/cgroup").read_text().strip()
    vmm_cgroup = cgroups.CGROUP_ROOT / cgroup_entry.removeprefix("0::/")
    assert vmm_cgroup.parts[-3:-1] == ("agentenv.service", "sandboxes"), vmm_cgroup
    assert (vmm_cgroup / "memory.max").read_text().strip().isdecimal()
    container.run_script("agentenv uninstall")
    assert not vmm_cgroup.parent.parent.exists()
