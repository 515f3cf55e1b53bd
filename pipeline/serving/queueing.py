"""Gives requests the engine one at a time, so that no answer depends on another request."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pipeline.runtime.runner import Runner
from pipeline.serving.answering import Job, Piece, answer
from pipeline.text.tokenizer import Tokenizer


class QueueFullError(Exception):
    pass


class EngineQueue:
    def __init__(self, runner: Runner, tokenizer: Tokenizer, most_waiting: int) -> None:
        self.runner = runner
        self.tokenizer = tokenizer
        self.most_waiting = most_waiting
        self.present = 0  # requests that wait or run
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._thread.shutdown()

    async def run(self, jobs: Sequence[Job]) -> AsyncIterator[tuple[int, Piece]]:
        """Each piece with the index of its job. Closing or cancelling this ends the work at its next token."""
        if self.present > self.most_waiting:
            raise QueueFullError
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[tuple[int, Piece] | None] = asyncio.Queue()
        wanted = True

        def send(index: int, piece: Piece) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, (index, piece))

        def work() -> None:
            for index, job in enumerate(jobs):
                if wanted:
                    answer(self.runner, self.tokenizer, job, partial(send, index), lambda: wanted)

        def ended(future: asyncio.Future[None]) -> None:
            """The next request does not wait for this one's client, which may read slowly."""
            self.present -= 1
            self._turn.release()
            future.exception()  # nobody is left to hear of it if the client has gone
            pieces.put_nowait(None)

        self.present += 1
        try:
            await self._turn.acquire()
        except asyncio.CancelledError:
            self.present -= 1
            raise
        working = loop.run_in_executor(self._thread, work)
        working.add_done_callback(ended)
        try:
            while item := await pieces.get():
                yield item
            working.result()
        finally:
            wanted = False
