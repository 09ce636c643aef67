"""Runs the user's async functions in one event loop, so that they can keep a client or a semaphore between calls."""

import asyncio
import threading
from collections.abc import Awaitable
from functools import cache
from typing import Any

_MAKING_THE_LOOP = threading.Lock()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The loop has a thread of its own, since a notebook's loop is already running in the main one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def abandon_event_loop() -> None:
    """Gives later calls a new loop, since a function that has not returned may block this one."""
    _event_loop.cache_clear()


def wait_for(awaitable: Awaitable[Any]) -> Any:
    async def outcome() -> tuple[Any, SystemExit | None]:
        try:
            return await awaitable, None
        except SystemExit as error:  # It would end the loop, and the caller would wait for ever.
            return None, error

    with _MAKING_THE_LOOP:
        loop = _event_loop()
    returned, exit_error = asyncio.run_coroutine_threadsafe(outcome(), loop).result()
    if exit_error:
        raise exit_error
    return returned
