"""JSON documents that never change, and take too long to build on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import orjson

from opserve_service.http.responses import BufferResponse

_executor = ThreadPoolExecutor(1, "opserve-document")


class StaticDocument:
    """The result of `build`, which runs once, on a thread, when it is first needed."""

    def __init__(self, build: Callable[[], dict[str, Any]]) -> None:
        self._build = build

    async def get_document(self) -> dict[str, Any]:
        """Return the document. Do not modify it."""
        return (await self._get_result())[0]

    async def make_response(self) -> BufferResponse:
        """Return a response whose body is the document."""
        return BufferResponse([(await self._get_result())[1]], {})

    async def _get_result(self) -> tuple[dict[str, Any], bytes]:
        return await asyncio.shield(asyncio.wrap_future(self._future))

    @cached_property
    def _future(self) -> Future[tuple[dict[str, Any], bytes]]:
        return _executor.submit(lambda: (document := self._build(), orjson.dumps(document)))
