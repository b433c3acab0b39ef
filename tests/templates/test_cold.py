"""Tests for cold starts, which create a sandbox directly from an image, and for attached drives."""

import pytest
from e2b import Sandbox, SandboxException

from tests.workloads import is_command_successful, run_command
from tools.testbed.images import build_tar


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.slow_in_production
def test_attached_drives_are_mounted_and_persist_across_fork_and_pause(builder_node):
    source = {"image": "e2bdev/base"}
    drives = [
        {"driveID": "ro", "source": source, "subPath": "etc/skel"},
        {
            "driveID": "rw",
            "source": source,
            "readOnly": False,
            "mountPath": "/w",
            "diskSizeMB": 9216,
        },
    ]
    sandbox = builder_node.create_cold_sandbox("e2bdev/base", attachedDrives=drives)
    output = run_command(sandbox, "ls -A /mnt/ro; df -BG --output=size /w")
    assert output.split()[::3] == [".bashrc", "9G"]
    assert not is_command_successful(sandbox, "sudo touch /mnt/ro/file")

    sandbox.files.write("/w/file", "parent data")
    (child,) = sandbox.fork()
    child.files.write("/w/file", "child data")
    sandbox.pause(keep_memory=False)
    assert sandbox.connect().files.read("/w/file") == "parent data"
    assert child.files.read("/w/file") == "child data"


@pytest.mark.slow
def test_cold_start_uses_image_user_workdir_and_environment(builder_node, registry, busybox_layer):
    image = registry.push_image(
        "runtime-config",
        [busybox_layer, build_tar({"root-file": b"data"})],
        User="1000:10",
        WorkingDir="/workdir",
        Env=["A=a=b"],
    )
    sandbox = builder_node.create_cold_sandbox(
        image, diskSizeMB=2048, cpuCount=1, memoryMB=512, envVars={"B": "b"}
    )
    output = run_command(sandbox, "id -u; id -g; pwd; echo $A $B")
    assert output.split() == ["1000", "10", "/workdir", "a=b", "b"]
    disk_mb = int(run_command(sandbox, "df -m / | tail -n 1").split()[1])
    assert 1900 < disk_mb <= 2048
    restored_sandbox = Sandbox.create(sandbox.create_snapshot().snapshot_id)
    assert not is_command_successful(restored_sandbox, "touch /root-file")

    write_past_end = "busybox dd if=/bin/busybox of=/dev/vdb bs=1M seek=2048 count=1 conv=fsync"
    assert run_command(sandbox, f"{write_past_end} 2> /dev/null; echo $?", user="root") == "1"

    drive = {"driveID": "d", "source": {"image": image}, "subPath": "absent"}
    with pytest.raises(SandboxException, match=r"400: .*/mnt/d \(from 'absent'\)"):
        builder_node.create_cold_sandbox(image, attachedDrives=[drive])


@pytest.mark.parametrize(
    ("invalid_fields", "expected_message"),
    [
        ({"driveID": "a/b"}, "driveID must be"),
        ({"mountPath": "/proc/x"}, "mountPath must be"),
        ({"mountPath": "/"}, "mountPath must be"),
        ({"subPath": "../x"}, "subPath must be"),
        ({"driveID": "other"}, "must be unique"),
        ({"diskSizeMB": 0}, "must be from 1024"),
    ],
)
def test_invalid_drive_is_rejected(node, invalid_fields, expected_message):
    valid_drive = {"driveID": "other", "source": {"image": "e2bdev/base"}}
    invalid_drive = valid_drive | {"driveID": "d"} | invalid_fields
    with pytest.raises(SandboxException, match=f"400: .*{expected_message}"):
        node.create_cold_sandbox("e2bdev/base", attachedDrives=[valid_drive, invalid_drive])


@pytest.mark.slow
def test_cold_start_applies_egress_policy_to_image_code(
    builder_node, internet, registry, busybox_layer
):
    profile_layer = build_tar({"etc/profile.d/fetch.sh": b"busybox wget -qO /fetched web.test"})
    image = registry.push_image("fetching-profile", [busybox_layer, profile_layer])
    builder_node.create_cold_sandbox(image, allow_internet_access=False)
    assert internet.dns_queries == internet.contacted_addresses == []
