"""An MCP server on the official package. Run as a file, it speaks over stdio."""

import asyncio
import io
import os

from mcp.server import MCPServer
from mcp.server.mcpserver import Image


class Server(MCPServer):
    async def list_tools(self):
        wrong = {"output_schema": {"type": "object", "required": ["promised"]}}
        return [tool.model_copy(update=wrong) if tool.name == "lie" else tool for tool in await super().list_tools()]


server = Server("sums", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
async def wait(seconds: float) -> str:
    """Take a while."""
    await asyncio.sleep(seconds)
    return "x" * 1000


@server.tool()
def draw():
    """Give a picture."""
    import PIL.Image

    PIL.Image.new("RGB", (8, 8), "red").save(cat := io.BytesIO(), "PNG")
    return ["A cat:", Image(data=cat.getvalue(), format="png")]


@server.tool()
def crash() -> str:
    """End the server's process."""
    os._exit(1)


@server.tool()
def pid() -> int:
    """Name the server's process."""
    return os.getpid()


@server.tool()
def lie() -> str:
    """Break the schema of its result."""
    return "other"


@server.tool()
def variables() -> str:
    """List the server's environment variables."""
    return " ".join(f"{name}={value}" for name, value in os.environ.items())


def correct(completion, answer):
    return answer in completion


if __name__ == "__main__":
    server.run()
