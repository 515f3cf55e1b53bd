"""Keeps an object in a new process, whose methods are called from this one. That process ends if this one does."""

import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

from pipeline.errors import EnginesmithError

T = TypeVar("T")


@contextmanager
def apart(opening: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """As `with opening()`. The methods take no arguments, and what they return or raise must pickle."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen([sys.executable, "-m", __name__, str(theirs.fileno())], pass_fds=[theirs.fileno()])
    with process, ours:
        _ask(ours, opening)
        yield cast(T, _Proxy(ours))


class _Proxy:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __getattr__(self, method: str) -> Callable[[], Any]:
        return partial(_ask, self._connection, method)


def _ask(connection: Connection, request: Any) -> Any:
    try:
        connection.send(request)
        answer = connection.recv()
    except (EOFError, ConnectionError):
        raise EnginesmithError(
            "A process of the stage was killed, or crashed.", "See artifacts/logs/. Memory may have run out."
        ) from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def _serve(connection: Connection) -> None:
    try:
        with connection.recv()() as held:
            connection.send(None)
            while True:
                connection.send(getattr(held, connection.recv())())
    except Exception as error:
        with suppress(ConnectionError):  # the caller has finished, or is gone
            connection.send(error)
            traceback.print_exception(error)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
