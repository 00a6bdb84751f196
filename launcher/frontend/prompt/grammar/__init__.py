"""Grammars for llguidance: writing one for a request, and checking it before any worker sees it."""
