"""Serves tools over MCP's streamable HTTP, with the official package. It keeps no state between requests."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from tokengym.environments.core.images import image_of, is_image_part
from tokengym.environments.core.messages import Message, Tool, ToolCall, as_parts, joined_parts
from tokengym.errors import TokengymError, require_extra
from tokengym.serving import guards


async def serve_tools(
    list_tools: Callable[[], Awaitable[list[Tool]]],
    call_tool: Callable[[ToolCall], Awaitable[list[Message]]],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """Answer one request.

    `call_tool` returns the messages that answer a call. A TokengymError from it becomes a result marked as an error.
    """
    require_extra("mcp", "mcp")
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    async def on_list_tools(*_: Any) -> types.ListToolsResult:
        functions = [tool["function"] for tool in await list_tools()]
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=function["name"],
                    description=function.get("description"),
                    input_schema={"type": "object"} | (function.get("parameters") or {}),
                )
                for function in functions
            ]
        )

    async def on_call_tool(_: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            messages, failed = await call_tool(ToolCall(call.name, call.arguments or {})), False
        except TokengymError as error:
            messages, failed = [{"content": str(error)}], True
        contents = [joined_parts(as_parts(message.get("content")), "") for message in messages]
        parts = as_parts(joined_parts([part for content in contents for part in as_parts(content)], "\n\n"))
        return types.CallToolResult(content=[block(part) for part in parts or [{"text": ""}]], is_error=failed)

    def block(part: dict[str, Any]) -> types.ContentBlock:
        if not is_image_part(part):
            return types.TextContent(type="text", text=part["text"])
        kind, _, data = image_of(part).url.removeprefix("data:").partition(";base64,")
        return types.ImageContent(type="image", data=data, mime_type=kind)

    if scope["method"] != "POST":  # there is no stream to listen to, and no session to end
        await guards.respond(send, 405, b"{}", [(b"allow", b"POST")])
        return
    server: Server[Any] = Server("tokengym", on_list_tools=on_list_tools, on_call_tool=on_call_tool)
    manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
    async with manager.run():
        await manager.handle_request(scope, receive, send)
