"""An MCP server with one tool, on standard input and output."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("sky")


@server.tool(annotations={"readOnlyHint": True})
def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"17 degrees in {city}"


server.run()
