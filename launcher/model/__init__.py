"""Finding, fetching and checking a model's files."""
