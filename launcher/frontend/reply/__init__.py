"""Takes the text of a chat's reply apart: reasoning, content and tool calls."""
