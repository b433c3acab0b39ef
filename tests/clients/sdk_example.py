"""A typical E2B client program, which runs with each supported version of the Python SDK."""

import asyncio  # noqa: TID251
import io
import os
import time

import httpx
from e2b import AsyncSandbox, CommandExitException, PtySize, Sandbox, SandboxQuery


def fetch_from_port(sandbox, port):
    url = os.environ.get("E2B_SANDBOX_URL") or f"https://{sandbox.get_host(port)}"
    return httpx.get(url, headers={"Host": sandbox.get_host(port)}).text


def exercise_sync_api():
    sandbox = Sandbox.create(metadata={"k": "a&b"}, envs={"A": "1"})
    assert sandbox.commands.run("echo $A; curl -s web.test").stdout == "1\n198.51.100.10"
    try:
        sandbox.commands.run("exit 3")
    except CommandExitException as error:
        exit_code = error.exit_code
    assert exit_code == 3

    data = os.urandom(1 << 20)
    sandbox.files.write("dir/data", io.BytesIO(data))
    assert sandbox.files.read("dir/data", format="bytes") == data
    assert httpx.get(sandbox.download_url("dir/data", use_signature_expiration=60)).content == data
    watcher = sandbox.files.watch_dir("dir")
    sandbox.files.rename("dir/data", "dir/moved")
    assert [event.name for event in watcher.get_new_events()] == ["data", "moved"]

    server_script = r"printf 'HTTP/1.0 200 OK\r\n\r\nhello'; sleep 1"
    sandbox.files.write("server.sh", server_script)
    sandbox.commands.run("socat tcp-listen:3000,fork exec:'sh server.sh'", background=True)
    while fetch_from_port(sandbox, 3000) != "hello":
        time.sleep(0.1)

    snapshot = sandbox.create_snapshot()
    sandbox.pause()
    (sandbox_info,) = Sandbox.list(SandboxQuery(metadata={"k": "a&b"})).next_items()
    assert (sandbox_info.sandbox_id, sandbox.is_running()) == (sandbox.sandbox_id, False)
    for restored in Sandbox.connect(sandbox.sandbox_id), Sandbox.create(snapshot.snapshot_id):
        assert fetch_from_port(restored, 3000) == "hello"
        assert restored.kill()


async def exercise_async_api():
    sandbox = await AsyncSandbox.create()
    results = await asyncio.gather(*(sandbox.commands.run(f"echo {index}") for index in range(8)))
    assert [int(result.stdout) for result in results] == list(range(8))

    events = asyncio.Queue()
    watcher = await sandbox.files.watch_dir("/home/user", events.put_nowait)
    await sandbox.files.write("new", "text")
    assert (await events.get()).name == "new"
    await watcher.stop()

    terminal_output = bytearray()
    terminal = await sandbox.pty.create(PtySize(rows=24, cols=97), on_data=terminal_output.extend)
    await sandbox.pty.send_stdin(terminal.pid, b"tput cols; exit\n")
    await terminal.wait()
    assert b"97" in terminal_output
    assert await sandbox.kill()


exercise_sync_api()
asyncio.run(exercise_async_api())
os._exit(0)  # A native thread of the SDK can abort the interpreter as it shuts down.
