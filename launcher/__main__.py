"""`python -m launcher` is `paddock`."""

import os
import sys

# `-m` puts the working folder first on the path, where a user's own worker.py or ipc.py would shadow ours. So it is
# taken off, unless it is the folder that Paddock itself is in.
if sys.path[0] == os.getcwd() and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from launcher.cli.main import main

main()
