"""Forking a sandbox: inheritance, isolation and memory sharing."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxException

from tests.workloads import read_from_disk, run_command, run_in_repl, start_repl
from tools.testbed import leaks
from tools.testbed.harness import wait_until

DIGEST_CODE = "result = hashlib.md5(data).hexdigest()"


def fork_sandbox(sandbox, count=1):
    children = sandbox.fork(count=count)
    assert [type(child) for child in children] == [Sandbox] * count, children
    return children


@pytest.mark.slow
def test_all_children_inherit_files_and_processes(sandbox):
    sandbox.files.write("task.py", "import time\ntime.sleep(1000)")
    task = sandbox.commands.run("exec python3 task.py", background=True)
    children = fork_sandbox(sandbox, 16)
    assert len({target_sandbox.sandbox_id for target_sandbox in [sandbox, *children]}) == 17
    for child in children:
        assert child.files.read("task.py").startswith("import time")
        assert [process.pid for process in child.commands.list()] == [task.pid]


@pytest.mark.portable
def test_children_diverge_in_memory_and_disk_and_outlive_parent(sandbox):
    start_repl(sandbox)
    run_in_repl(sandbox, "value = 'shared'")
    run_command(sandbox, "echo -n shared > file; sync")
    all_sandboxes = [sandbox, *fork_sandbox(sandbox, 2)]
    for index, target_sandbox in enumerate(all_sandboxes):
        run_in_repl(target_sandbox, f"value += ' {index}'")
        run_command(target_sandbox, f"echo -n ' {index}' >> file; sync")

    def assert_diverged(index):
        assert run_in_repl(all_sandboxes[index], "result = value") == f"shared {index}"
        assert read_from_disk(all_sandboxes[index], "file") == f"shared {index}"

    assert_diverged(0)
    sandbox.kill()
    assert_diverged(1)
    assert_diverged(2)


@pytest.mark.portable
@pytest.mark.slow_in_production
def test_nested_fork_has_changes_of_both_generations(sandbox):
    start_repl(sandbox)
    for generation in "parent", "child":
        run_in_repl(sandbox, f"{generation} = 1")
        run_command(sandbox, f"echo {generation} >> file; sync")
        (sandbox,) = fork_sandbox(sandbox)
    assert run_in_repl(sandbox, "result = parent + child") == "2"
    assert read_from_disk(sandbox, "file") == "parent\nchild"


def test_child_has_new_identity_and_inherits_settings(node):
    parent = Sandbox.create(envs={"COLOR": "red", "E2B_SANDBOX_ID": "x"}, metadata={"a": "b"})
    parent_end_at = parent.get_info().end_at
    (child,) = fork_sandbox(parent)
    for target_sandbox in parent, child:
        assert (
            run_command(target_sandbox, "echo $COLOR $E2B_SANDBOX_ID")
            == f"red {target_sandbox.sandbox_id}"
        )
    child_info = child.get_info()
    assert child_info.metadata == {"a": "b"}
    assert round((child_info.end_at - child_info.started_at).total_seconds()) == 300
    assert parent.get_info().end_at == parent_end_at

    parent_token = node.http.get(f"/sandboxes/{parent.sandbox_id}").json()["envdAccessToken"]
    headers = {"E2b-Sandbox-Id": child.sandbox_id, "X-Access-Token": parent_token}
    assert node.http.get("/files?path=/etc/hosts", headers=headers).status_code == 401


@pytest.mark.portable
def test_random_values_after_fork_are_unique(sandbox):
    # The script sleeps between reads, so that each value is read either before or after the fork.
    script = (
        "import os, time\nwhile True: print(os.getrandom(8).hex(), flush=True); time.sleep(.02)"
    )
    sandbox.files.write("print_random.py", script)
    sandbox.commands.run("python3 print_random.py > values", background=True)
    run_command(sandbox, "until [ -s values ]; do sleep 0.1; done")
    all_sandboxes = [sandbox, *fork_sandbox(sandbox, 2)]
    count_at_fork = len(sandbox.files.read("values").split())
    wait_until(
        lambda: all(
            len(target_sandbox.files.read("values").split()) > count_at_fork + 5
            for target_sandbox in all_sandboxes
        )
    )
    value_lists = [target_sandbox.files.read("values").split() for target_sandbox in all_sandboxes]
    inherited_count = len(
        list(takewhile(lambda values: len(set(values)) == 1, zip(*value_lists, strict=False)))
    )
    new_values = [value for value_list in value_lists for value in value_list[inherited_count:]]
    assert inherited_count <= count_at_fork + 1
    assert len(set(new_values)) == len(new_values)


@pytest.mark.slow
def test_parent_output_is_complete_across_forks(sandbox):
    with ThreadPoolExecutor() as executor:
        output_future = executor.submit(run_command, sandbox, "touch started; seq 1500000")
        run_command(sandbox, "until [ -e started ]; do :; done")
        for _ in range(3):
            (child,) = fork_sandbox(sandbox)
            assert run_command(child, "echo alive") == "alive"
            child.kill()
        assert output_future.result().split() == [str(number) for number in range(1, 1500001)]


@pytest.mark.parametrize("read_timeout_seconds", [0.01, 0.1, 0.5])
def test_cancelled_fork_leaves_no_children_or_vmms(node, sandbox, read_timeout_seconds):
    node.wait_for_pools()
    initial_vmm_count = len(leaks.list_vmm_pids(node))
    with pytest.raises(httpx.ReadTimeout):
        path = f"/sandboxes/{sandbox.sandbox_id}/fork"
        node.http.post(
            path, json={"count": 100}, timeout=httpx.Timeout(5, read=read_timeout_seconds)
        )
    assert run_command(sandbox, "echo alive") == "alive"
    wait_until(lambda: len(node.http.get("/v2/sandboxes").json()) == 1, 5)
    wait_until(lambda: len(leaks.list_vmm_pids(node)) == initial_vmm_count)


def test_fork_of_paused_sandbox_is_rejected(sandbox):
    sandbox.pause()
    with pytest.raises(SandboxException, match=r"409.*is paused"):
        sandbox.fork()


@pytest.mark.slow
def test_fork_creates_100_children(node, sandbox):
    sandbox.files.write("marker", "inherited")
    results = node.http.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json={"count": 100}).json()
    assert len({result["sandbox"]["sandboxID"] for result in results}) == 100
    for result in results:
        assert Sandbox.connect(result["sandbox"]["sandboxID"]).files.read("marker") == "inherited"


@pytest.mark.slow
def test_fork_chain_keeps_changes_of_every_generation(sandbox, select_size):
    start_repl(sandbox)
    run_in_repl(sandbox, "depths = []; data = b''")
    depths = range(select_size(13, 24))
    for depth in depths:
        # Large changes become mapped layers, and small ones are copied into guest RAM.
        allocation_code = "data += os.urandom(1 << 20) * 36;" if depth % 8 == 3 else ""
        digest = run_in_repl(sandbox, f"depths.append({depth}); {allocation_code} {DIGEST_CODE}")
        run_command(sandbox, f"echo {depth} >> file; sync")
        (child,) = fork_sandbox(sandbox)
        sandbox.kill()
        sandbox = child
        assert run_in_repl(sandbox, DIGEST_CODE) == digest
    assert run_in_repl(sandbox, "result = depths") == str(list(depths))
    assert read_from_disk(sandbox, "file").split() == [str(depth) for depth in depths]


def get_mtimes_and_block_counts(paths):
    return [(path.stat().st_mtime_ns, path.stat().st_blocks) for path in paths]


def get_private_memory_mb(pid):
    smaps = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(smaps.split("Anonymous:")[1].split()[0]) / 1024


@pytest.mark.slow
def test_children_share_large_memory_and_free_it_independently(start_node):
    node = start_node(pool_ready=0, pool_spares=0)
    template_layer_paths = sorted(node.state_directory.layers_directory.glob("*.flat"))
    initial_stats = get_mtimes_and_block_counts(template_layer_paths)
    parent = Sandbox.create()
    start_repl(parent)
    digest = run_in_repl(parent, f"data = bytearray(os.urandom(1 << 20)) * 200; {DIGEST_CODE}")
    (parent_vmm_pid,) = leaks.list_vmm_pids(node)
    reading_child, writing_child = fork_sandbox(parent, 2)
    child_vmm_pids = set(leaks.list_vmm_pids(node)) - {parent_vmm_pid}
    assert run_in_repl(reading_child, DIGEST_CODE) == digest
    assert max(map(get_private_memory_mb, child_vmm_pids)) < 100

    run_in_repl(writing_child, "data[::4096] = bytes(len(data) // 4096)")
    private_mb_by_pid = {
        pid: size_mb
        for pid in leaks.list_vmm_pids(node)
        if (size_mb := get_private_memory_mb(pid)) > 200
    }
    assert len(private_mb_by_pid) == 2
    # The parent maps a flat file, and the child maps a FUSE export.
    for target_sandbox in parent, writing_child:
        run_in_repl(target_sandbox, "del data")
    wait_until(
        lambda: all(
            get_private_memory_mb(pid) < size_mb - 100 for pid, size_mb in private_mb_by_pid.items()
        )
    )
    assert run_in_repl(reading_child, DIGEST_CODE) == digest
    assert get_mtimes_and_block_counts(template_layer_paths) == initial_stats
    for target_sandbox in parent, writing_child:
        assert (
            run_in_repl(fork_sandbox(target_sandbox)[0], "result = 'data' in globals()") == "False"
        )


@pytest.mark.slow
def test_fork_during_heavy_traffic_fails_no_request(sandbox):
    data = os.urandom(3 << 20)
    deadline = time.monotonic() + 6

    def generate_traffic(file_name):
        while time.monotonic() < deadline:
            sandbox.files.write(file_name, data)
            assert sandbox.files.read(file_name, format="bytes") == data
            assert run_command(sandbox, f"echo {file_name}") == file_name

    for file_name in "ab":
        sandbox.files.write(file_name, data)
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(generate_traffic, file_name) for file_name in "ab"]
        while time.monotonic() < deadline:
            (child,) = fork_sandbox(sandbox)
            assert child.files.read("a", format="bytes") == data
            child.kill()
        for future in futures:
            future.result()
