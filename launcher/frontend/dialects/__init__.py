"""The JSON of each API that Paddock speaks."""
