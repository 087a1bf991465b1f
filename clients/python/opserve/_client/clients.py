"""The blocking and asynchronous clients, which differ only in how they perform I/O."""

import time
from collections.abc import Awaitable
from typing import Any, Self

from opserve._client.base import BaseClient
from opserve._client.state import RequestSpec
from opserve._context import enter_client, exit_client
from opserve._transport.deadline import get_remaining_seconds
from opserve._transport.messages import Request, StreamingResponse


class Client(BaseClient[Any]):
    """A thread-safe, blocking client of the service at `url`, which defaults to `OPSERVE_URL`.

    The tensor API uses it inside `with client:`. Leaving the outermost such block closes it.
    """

    def _send_request(self, spec: RequestSpec) -> Any:
        state, retries = self.state, self._create_retry_state(spec)
        while True:
            request = state.build_request(spec, self._binary)
            try:
                response = state.transport.send(request, retries.deadline)
            except BaseException as error:
                delay = state.get_retry_delay(request, error, retries)
            else:
                delay = state.get_retry_delay(request, response, retries)
            if delay is None:
                return state.decode_response(spec, request, response, retries)
            time.sleep(delay)

    def close(self) -> None:
        """Free this client's kept tensors, and stop its service if `local` started it."""
        self.state.is_closed = True
        self.state.exit_stack.close()

    def __enter__(self) -> Self:
        enter_client(self, self._request_fields.get("mode"), self._request_fields.get("device"))
        return self

    def __exit__(self, *_: object) -> None:
        if exit_client(self) and not self._is_derived:
            self.close()

    def __repr__(self) -> str:
        return f"<opserve.Client {self.url}>"


class AsyncClient(BaseClient[Awaitable[Any]]):
    """A client with the same methods as `Client`, each of which returns an awaitable."""

    async def _send_request(self, spec: RequestSpec) -> Any:
        import asyncio  # Imported here so that blocking clients do not load it.

        state, retries = self.state, self._create_retry_state(spec)
        while True:
            request = state.build_request(spec, self._binary)
            try:
                if retries.deadline is None:
                    response = await self._send_attempt(request)
                else:
                    async with asyncio.timeout(get_remaining_seconds(retries.deadline)):
                        response = await self._send_attempt(request)
            except BaseException as error:
                delay = state.get_retry_delay(request, error, retries)
            else:
                delay = state.get_retry_delay(request, response, retries)
            if delay is None:
                return state.decode_response(spec, request, response, retries)
            await asyncio.sleep(delay)

    async def _send_attempt(self, request: Request) -> StreamingResponse:
        async with self.state.get_concurrency_limiter():
            return await self.state.transport.asend(request)

    async def aclose(self) -> None:
        """Free this client's kept tensors, and close its connections."""
        import asyncio

        self.state.is_closed = True
        await self.state.transport.aclose()
        await asyncio.to_thread(self.state.exit_stack.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._is_derived:
            await self.aclose()
