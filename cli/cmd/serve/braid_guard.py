"""Middleware that `braid serve --lan` gives to vLLM.

vLLM asks for its key only under a few paths, and others, such as /invocations, run the model too.
"""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

Call = Callable[..., Awaitable[Any]]


class RequireKey:
    def __init__(self, app: Call) -> None:
        self.app = app
        self.key = os.environb[b"VLLM_API_KEY"]

    def admits(self, scope: dict[str, Any]) -> bool:
        # A browser sends OPTIONS before it will send a key.
        if scope["type"] == "lifespan" or scope.get("method") == "OPTIONS":
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_key = scheme.lower() == b"bearer" and hmac.compare_digest(key, self.key)
        return has_key or scope["path"] == "/health"

    async def __call__(self, scope: dict[str, Any], receive: Call, send: Call) -> None:
        if self.admits(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error":"Unauthorized"}'})
