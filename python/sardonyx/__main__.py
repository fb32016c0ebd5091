"""The `sardonyx` command, as the wheel installs it."""

import os
import signal
import sys

from . import _native


def main() -> None:
    # Python's own handler would wait for the command to return before it acted on Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault(*_native.DRIVER_SETTING)
    sys.exit(_native.command(["sardonyx", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
