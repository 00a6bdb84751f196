"""KV memory, by kind of device."""
