"""PID 1 of every sandbox. It receives calls from the node and dispatches them to handlers."""

import gc
import json
import os
import time
from collections.abc import Callable
from functools import partial
from types import GeneratorType
from typing import Any

from agentenv.guest import boot, file_transfer, filesystem, protocol, users, volumes
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.environment_server import EnvironmentServer
from agentenv.guest.event_loop import EventLoop, run_callback
from agentenv.guest.processes import ProcessManager
from agentenv.guest.transport import HostTransport
from agentenv.guest.tunnel import LoopbackTunnel
from agentenv.guest.usage import UsageReader, drop_caches
from agentenv.guest.watchers import WatcherManager
from agentenv.guest.workload_cgroup import WorkloadCgroup
from agentenv.guest.writeback import FileSystemSyncer


class GuestAgent:
    """Owns the guest's event loop, its transport to the node, and the request handlers."""

    def __init__(self) -> None:
        self._loop = EventLoop()
        self._transport = HostTransport(self._loop, self._receive_frames)
        self._entropy_pool = boot.EntropyPool()
        self._cgroup = WorkloadCgroup(self._loop)
        process_manager = ProcessManager(self._loop, self._cgroup)
        self._process_manager = process_manager
        self._calls_by_id: dict[int, IncomingCall] = {}
        self._has_stale_calls = False
        EnvironmentServer(self._loop, lambda: process_manager.environment_json)
        watcher_manager = WatcherManager(self._loop)
        handlers: dict[type, Callable[[IncomingCall, Any], object]] = {
            protocol.StartProcess: process_manager.start_process,
            protocol.StartBuildStep: process_manager.start_process,
            protocol.AttachProcess: process_manager.attach_process,
            protocol.ReadOutput: process_manager.read_output,
            protocol.SignalProcess: process_manager.signal_process,
            protocol.WriteStdin: process_manager.write_stdin,
            protocol.ResizeTerminal: process_manager.resize_terminal,
            protocol.ListProcesses: process_manager.list_processes,
            protocol.ReadFile: file_transfer.read_file,
            protocol.WriteFile: file_transfer.UploadManager(self._loop).start_upload,
            protocol.StatPath: filesystem.stat_path,
            protocol.MakeDirectory: filesystem.make_directory,
            protocol.MovePath: filesystem.move_path,
            protocol.RemovePath: filesystem.remove_path,
            protocol.ListDirectory: filesystem.list_directory,
            protocol.WatchDirectory: watcher_manager.watch_directory,
            protocol.PollWatcher: watcher_manager.poll_watcher,
            protocol.MountVolumes: volumes.mount_volumes,
            protocol.ResolveUser: users.resolve_user,
            protocol.SetResourceLimits: self._cgroup.set_resource_limits,
            protocol.GetResourceUsage: UsageReader().report_usage,
            protocol.DropCaches: drop_caches,
            protocol.SyncFileSystems: FileSystemSyncer(self._loop).sync_file_systems,
            protocol.OpenTunnel: partial(LoopbackTunnel, self._loop),
        }
        self._handlers_by_name = {
            protocol.MESSAGE_FORMATS[request_type].name: (request_type, handler)
            for request_type, handler in handlers.items()
        }

    def serve_forever(self) -> None:
        """Run the event loop. It starts suspended, and while suspended reads only the transport."""
        self._loop.is_suspended = True
        # Without this, a garbage collection would dirty every heap page, in every sandbox.
        gc.freeze()
        while True:
            if self._loop.is_suspended:
                self._transport.wait_readable()
                run_callback(self._receive_frames)
            else:
                self._loop.run_once()

    def _receive_frames(self) -> None:
        for frame_kind, call_id, payload in self._transport.receive_frames():
            if frame_kind == protocol.FRAME_NEW_SESSION:
                self._has_stale_calls = True
                self._loop.is_suspended = True
                self._transport.send(protocol.SESSION_MARKER)
            elif frame_kind == protocol.FRAME_PREPARE:
                self._handle_prepare(payload)
                self._send_done(call_id)
            elif frame_kind == protocol.FRAME_FREEZE:
                self._handle_freeze(payload)
                self._send_done(call_id)
            elif frame_kind == protocol.FRAME_THAW:
                self._handle_thaw(payload)
            elif not self._loop.is_suspended:
                self._dispatch_frame(frame_kind, call_id, payload)

    def _send_done(self, call_id: int) -> None:
        self._transport.send(
            protocol.encode_frame(protocol.FRAME_RESULT, call_id, protocol.DONE_PAYLOAD)
        )

    def _dispatch_frame(self, frame_kind: int, call_id: int, payload: bytes) -> None:
        call = (
            IncomingCall(self._transport, self._calls_by_id, call_id)
            if frame_kind == protocol.FRAME_CALL
            else self._calls_by_id.get(call_id)
        )
        if call is None:
            return
        try:
            if frame_kind == protocol.FRAME_CALL:
                self._start_call(call, payload)
            elif frame_kind == protocol.FRAME_DATA:
                call.on_data(payload)
            elif frame_kind == protocol.FRAME_END:
                call.on_end()
            elif frame_kind == protocol.FRAME_CREDIT:
                call.add_credit(int(payload))
            elif frame_kind == protocol.FRAME_CANCEL:
                call.abort()
        except Exception as error:
            call.abort(error)

    def _start_call(self, call: IncomingCall, payload: bytes) -> None:
        """Decode the request in `payload` and pass it to its handler."""
        request_name, fields = json.loads(payload)
        if request_name not in self._handlers_by_name:
            raise CallError("unimplemented", f"this sandbox's guest is too old for {request_name}")
        request_type, handler = self._handlers_by_name[request_name]
        keys = protocol.MESSAGE_FORMATS[request_type].keys
        if unknown_keys := sorted(fields.keys() - keys):
            message = f"this sandbox's guest is too old for {request_name} with {unknown_keys}"
            raise CallError("unimplemented", message)
        handler_result = handler(call, request_type(*(fields[key] for key in keys)))
        if isinstance(handler_result, GeneratorType):
            call.run_generator(self._loop, handler_result)

    def _handle_prepare(self, payload: bytes) -> None:
        time_ns, seed = protocol.PREPARE_HEADER.unpack_from(payload)
        time.clock_settime_ns(time.CLOCK_REALTIME, time_ns)
        self._entropy_pool.reseed(seed)
        self._process_manager.environment_json = payload[protocol.PREPARE_HEADER.size :]

    def _handle_freeze(self, payload: bytes) -> None:
        self._loop.is_suspended = True
        self._cgroup.freeze()
        if payload == protocol.FREEZE_SYNC_PAYLOAD:
            self._cgroup.wait_until_frozen()
            os.sync()

    def _handle_thaw(self, payload: bytes) -> None:
        if payload == protocol.THAW_UNCONFIRMED_PAYLOAD:
            # Sent output may have been lost, so the streams aborted below must be replayed.
            self._cgroup.is_freeze_requested = False
        if self._has_stale_calls:  # The previous session's callers are not connected to this VM.
            self._has_stale_calls = False
            for call in list(self._calls_by_id.values()):
                run_callback(call.abort)
        self._cgroup.thaw()
        self._loop.is_suspended = False


def main() -> None:
    """Initialize the system and serve calls. The init script runs this as PID 1."""
    boot.initialize_system()
    GuestAgent().serve_forever()
