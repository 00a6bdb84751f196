"""The command line, the Python client, and three kinds of process: launchers, front ends and the controller."""

# Nothing imported here may import `worker` or `ipc`: beside a user's script, files of those names would shadow ours.
from launcher.client.cluster import Cluster

__all__ = ["Cluster"]
