"""Which workers and cache managers run, and what follows when one dies."""
