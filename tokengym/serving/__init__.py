"""Holds what the SDK's endpoint and the servers share: checks of a request, the HTTP protocol, and tools over MCP."""
