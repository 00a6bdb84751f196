"""A cache manager's process."""

from cache_manager.manager import CacheManager
from ipc.child import Child, run_child, set_title
from ipc.messages import Manage


def main(child: Child) -> None:
    task = child.await_task(Manage)
    set_title(f"cache manager {task.role}")
    CacheManager(child, task).run()


if __name__ == "__main__":
    run_child("cache manager", main)
