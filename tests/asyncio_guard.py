"""Run `agentenv`, and exit with `EXIT_STATUS` if any code creates an asyncio loop."""

import asyncio  # noqa: TID251
import os
import traceback

from agentenv.cli.main import main

EXIT_STATUS = 70


def _exit_with_stack_trace(*_):
    traceback.print_stack()
    os._exit(EXIT_STATUS)


def install_guard():
    """Make this process exit with `EXIT_STATUS` when it creates an asyncio loop."""
    asyncio.BaseEventLoop.__init__ = _exit_with_stack_trace


if __name__ == "__main__":
    install_guard()
    main()
