"""The cache manager: the one owner of a role's KV memory."""
