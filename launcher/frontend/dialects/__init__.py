"""The JSON of each API that Paddock speaks. A dialect reads a body into a neutral request, and writes its reply."""
