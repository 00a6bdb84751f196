"""KV between hosts: each cache manager serves its pools' blocks, and fetches from the others."""
