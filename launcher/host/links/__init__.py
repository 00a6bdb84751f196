"""The links between the first host and the others."""
