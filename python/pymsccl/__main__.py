"""The `msccl` command of the wheel, which becomes the program that the package holds."""

import os
import signal
import sys

from ._files import COMMAND


def main() -> None:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(COMMAND, [str(COMMAND), *sys.argv[1:]])


if __name__ == "__main__":
    main()
