"""A trace of each request, for OpenTelemetry. Only `spans` and `collector` import its SDK."""
