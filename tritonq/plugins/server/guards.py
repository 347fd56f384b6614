"""Decide who may use the server, and how much a request may hold, before any of it is parsed."""

import hmac
import ipaddress
import re
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request

from tritonq.plugins.server.errors import ApiError

_LEAST_BODY_BYTES = 1 << 20
_BODY_BYTES_PER_TOKEN = 16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Access(NamedTuple):
    """With neither a key nor `is_open`, the server is for this machine alone."""

    key: str | None = None
    is_open: bool = False

    def check(self, headers: Headers) -> None:
        if self.key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self.key.encode())):
                raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        # A web page can point its own name at loopback, but the browser still sends that name.
        elif not (self.is_open or is_loopback(re.sub(r":\d*$", "", headers.get("host", "")).strip("[]"))):
            message = "the Host header must name this machine, unless the server has --api-key or --no-api-key"
            raise ApiError(message, status=403)


def body_limit(context: int) -> int:
    return max(_LEAST_BODY_BYTES, _BODY_BYTES_PER_TOKEN * context)


async def read_body(request: Request, limit: int) -> bytes:
    # A web page can post a form or plain text to any address, but JSON only with the server's consent.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the Content-Type header must be application/json", status=415)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise ApiError(f"the body is larger than {limit} bytes", status=413)
    return bytes(body)
