"""Events: what happened to the cluster, and why."""

import logging

log = logging.getLogger(__name__)


def note(kind: str, subject: str, text: str, level: int = logging.INFO, details: str = "") -> None:
    """`subject` names a process, a replica or a host, or is "cluster". Only the log gets the `details`."""
    log.log(level, "%s%s", text, details, extra={"event": kind, "subject": subject, "text": text})
