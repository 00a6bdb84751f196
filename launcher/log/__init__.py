"""The log, and text for a terminal."""
