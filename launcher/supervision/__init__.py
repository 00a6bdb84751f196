"""Which processes run, and what happens when one fails."""
