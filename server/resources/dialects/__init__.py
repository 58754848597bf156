"""Holds the protocols that the resource server speaks: our own, NeMo Gym's, OpenEnv's and MCP."""
