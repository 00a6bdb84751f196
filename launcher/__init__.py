"""The launcher: the command line, the HTTP API, and the supervision of workers and cache managers."""

# Nothing imported here may import `worker` or `ipc`: beside a user's script, files of those names would shadow ours.
from launcher.client.cluster import Cluster

__all__ = ["Cluster"]
