"""The resource server plays environments over HTTP. Start with routing.py, which passes each request to a protocol."""
