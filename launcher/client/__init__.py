"""Starting and calling a cluster from another process. Nothing here may import `worker` or `ipc`: see the parent."""
