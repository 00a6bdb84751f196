"""Which replicas run on which devices, and how much memory they get."""
