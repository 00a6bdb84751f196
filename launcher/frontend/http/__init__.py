"""Connections, routes, and who may call them."""
