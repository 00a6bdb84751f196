"""The worker: one process per device, holding nothing that cannot be thrown away."""
