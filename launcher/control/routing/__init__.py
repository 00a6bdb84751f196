"""Where each request runs, and its journal."""
