"""The routes, and the HTTP server."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tritonq.plugins.server import completions, guards, responses, schema
from tritonq.plugins.server.errors import ApiError, Json
from tritonq.plugins.server.service import Generation, Service

#: A large prompt holds one thread, and much memory, while it is tokenized.
_TOKENIZER_THREADS = 4
#: The fields with which a client labels a request. They go to the log.
_LABELS = {"user", "safety_identifier", "prompt_cache_key", "metadata"}

_logger = logging.getLogger("uvicorn.error")  # uvicorn's log for all but its line for each request


class Reply(Protocol):
    generation: Generation

    async def whole(self) -> Json: ...

    def events(self) -> AsyncIterator[str]: ...


def server(service: Service, access: guards.Access) -> uvicorn.Server:
    """Its `run([listener])` answers until a signal comes, and lets the answers in progress finish."""
    return uvicorn.Server(uvicorn.Config(_app(service, access), ws="none", lifespan="off"))


def _app(service: Service, access: guards.Access) -> Starlette:
    threads = ThreadPoolExecutor(_TOKENIZER_THREADS)
    model = {"id": service.name, "object": "model", "created": service.created, "owned_by": "tritonq"}

    def post(
        path: str, kind: type[schema.AnyRequest], reply_to: Callable[[Service, schema.AnyRequest], Reply]
    ) -> Route:
        def prepare(body: bytes) -> ASGIApp:
            request = schema.parse(kind, body)
            service.check_name(request.model)
            reply = reply_to(service, request)
            if labels := request.model_dump(include=_LABELS, exclude_none=True):
                _logger.info("Request %s has the labels %.500r", reply.generation.id, labels)
            return functools.partial(_send_until_hang_up, reply, request.stream)

        async def endpoint(request: Request) -> ASGIApp:
            access.check(request.headers)
            body = await guards.read_body(request, guards.body_limit(service.engine.context))
            return await asyncio.wrap_future(threads.submit(prepare, body))

        return Route(path, endpoint, methods=["POST"])

    async def models(request: Request) -> JSONResponse:
        access.check(request.headers)
        service.check_name(name := request.path_params.get("name"))
        return JSONResponse({"object": "list", "data": [model]} if name is None else model)

    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    routes = [
        post("/v1/chat/completions", schema.ChatRequest, completions.Chat),
        post("/v1/completions", schema.CompletionRequest, completions.Completion),
        post("/v1/responses", schema.ResponseRequest, responses.Response),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
    return Starlette(routes=routes, exception_handlers=handlers)


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("the body ended early")
    elif not isinstance(error, ApiError):
        error = ApiError("the server failed; its log has the cause", status=500)
    return JSONResponse(error.body(), error.status)


async def _send_until_hang_up(reply: Reply, stream: bool, scope: Scope, receive: Receive, send: Send) -> None:
    async def send_reply() -> None:
        if stream:
            headers = {"Cache-Control": "no-cache"}
            await StreamingResponse(reply.events(), 200, headers, "text/event-stream").stream_response(send)
        else:
            await JSONResponse(await reply.whole())(scope, receive, send)

    with reply.generation.running():
        await _first_of(send_reply(), receive())  # after the body, the only message is that the client has left


async def _first_of(*awaitables: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
