"""The attention store: the tier that outlives a cluster. `protocol` is public; the rest is internal."""
