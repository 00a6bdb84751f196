"""A tenant is whoever holds a key. Its terms come with each of its jobs, so a new controller needs nothing else."""

from ipc.codec import message

MAX_SALT_CHARACTERS = 1024  # that a client may send


@message
class Tenant:
    name: str = ""  # empty in a cluster without keys, where all requests are one tenant's
    weight: float = 1.0
    max_concurrency: int | None = None  # of its requests, running or waiting
    shares_cache: bool = True
    has_rivals: bool = False  # The cluster has other tenants.

    def salt(self, cache_salt: str) -> str:
        """A tenant that shares no cache gets a prefix longer than any client's salt, so no other can forge it."""
        return cache_salt if self.shares_cache else self.name.ljust(MAX_SALT_CHARACTERS + 1) + cache_salt
