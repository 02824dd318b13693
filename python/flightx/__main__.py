"""`python -m flightx` is the `flightx` command, for an environment that is not on the PATH."""

import os
import sys

from ._node import find_binary

if __name__ == "__main__":
    os.execv(find_binary(), ["flightx", *sys.argv[1:]])
