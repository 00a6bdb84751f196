"""A strict double of the AttentionStore SDK, which is not public. It follows how FastDeploy calls the real one.

It keeps its blocks in the folder that ATTENTIONSTORE_DOUBLE names, so that they outlive a process. There it also
lists each client built (`clients`) and each misuse (`misuse`). While a file `error` exists, calls fail with its text.
"""
