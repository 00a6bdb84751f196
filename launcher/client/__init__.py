"""Starting and calling a cluster from another process.

Nothing here may import `worker` or `ipc`. A user's own worker.py or ipc.py would shadow those packages.
"""
