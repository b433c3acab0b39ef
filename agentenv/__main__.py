"""The entry point for `python -m agentenv` and for the PyInstaller bundle."""

import sys

if getattr(sys, "frozen", False):
    from agentenv.linux import pyinstaller

    assert pyinstaller.BUNDLE_DIRECTORY
    pyinstaller.initialize_bundle(pyinstaller.BUNDLE_DIRECTORY)

from agentenv.cli.main import main

main()
