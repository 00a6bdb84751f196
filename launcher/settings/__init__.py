"""What the user asks for, and the defaults that fill in the rest."""
