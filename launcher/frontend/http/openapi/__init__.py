"""The OpenAPI document that /openapi.json serves."""
