"""The floor's server: a bare ASGI call that reads the request and answers with as many bytes as the path says."""

import sys

import uvicorn


async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    size = scope["path"][1:]
    body = b"0" * int(size) if size.isdecimal() else b""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    options = {"lifespan": "off", "log_level": "warning", "access_log": False, "proxy_headers": False}
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), **options)
