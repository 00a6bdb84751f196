"""What the processes are called, in messages, logs and the status."""

CONTROLLER = "controller"
LAUNCHER = "launcher"  # of the host that a message is sent on, or sent to
FIRST_LAUNCHER = "first-launcher"  # which runs the controller, and keeps the log and the totals

# The modules that the children run
WORKER_MODULE, MANAGER_MODULE = "worker", "cache_manager"
CONTROLLER_MODULE, FRONT_END_MODULE = "launcher.control", "launcher.frontend"


def manager_name(role: str, node: str = "", serial: int = 1) -> str:
    """`serial` is its model's."""
    return on_node(f"cache-{role}" if serial == 1 else f"cache-{role}-v{serial}", node)


def front_end_name(index: int) -> str:
    """On its own host. The rest of the cluster adds the host's name."""
    return f"frontend-{index}"


def is_front_end(name: str) -> bool:
    return name.startswith("frontend-")


def on_node(name: str, node: str) -> str:
    return f"{name}@{node}" if node else name
