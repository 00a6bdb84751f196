"""A front end: it serves the HTTP API, and keeps the master copy of its requests' journals."""
