"""Detection of leaked processes and descriptors by `ProcessLeakTracker`."""

import os
import socket
import subprocess

from tools.testbed import leaks


def test_preexisting_resources_are_not_reported_and_do_not_mask_leaks():
    with (
        socket.socket() as old_socket,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as old_process,
    ):
        tracker = leaks.ProcessLeakTracker()
        old_socket.close()
        old_process.communicate()
        assert (tracker.list_new_pids(), tracker.count_new_descriptors()) == ([], {})
        with open(os.devnull), subprocess.Popen(["sleep", "60"]) as leaked_process:
            reported_leaks = tracker.list_new_pids(), tracker.count_new_descriptors()
            leaked_process.kill()
    assert reported_leaks == ([leaked_process.pid], {os.devnull: 1})
