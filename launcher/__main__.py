"""`python -m launcher` is `paddock`."""

import os
import sys

# `-m` puts the working folder first, where a user's own worker.py or ipc.py would shadow ours.
if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from launcher.cli.main import main

main()
