"""Empty: the double has no collectives, so a replica on it has one rank."""
