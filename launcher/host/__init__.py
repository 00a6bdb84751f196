"""The launcher: it starts, watches and restarts its host's processes, and carries their messages."""
