"""Compatibility with the Harbor evaluation harness, through its E2B environment."""

import os
import subprocess
from pathlib import Path

import pytest

from tools.testbed import leaks


@pytest.mark.timeout(900)
def test_eight_concurrent_trials_get_full_reward(
    harbor_executable, start_node, registry, debian_rootfs_tar, tmp_path
):
    image = registry.push_image("debian", [debian_rootfs_tar.read_bytes()], Env=["FROM_IMAGE=yes"])
    start_node(leaks.CACHED_RESOURCE_TYPES, images_aliases=f"debian:12={image}")
    task_directory = Path(__file__).with_name("task")
    argv = [harbor_executable, "run", "-p", task_directory, *"-a oracle -e e2b -k 8 -n 8".split()]
    offline_environment = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    subprocess.run(argv, cwd=tmp_path, env=os.environ | offline_environment, check=True)
    rewards = [path.read_text() for path in tmp_path.glob("jobs/*/*/verifier/reward.txt")]
    assert rewards == ["1\n"] * 8
