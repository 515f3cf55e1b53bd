"""Our server in a thread of the test's own process, on loopback."""

import socket
import threading
from contextlib import closing, contextmanager

import uvicorn

from pipeline.engines.opening import open_engine
from pipeline.manifest import read_manifest
from pipeline.serving.names import served_names
from pipeline.serving.queueing import EngineQueue
from pipeline.serving.server import Service
from pipeline.text.tokenizer import Tokenizer


@contextmanager
def serving(folder, *, most_waiting=64, **changes):
    """Yields the address and the `Service`."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        open_engine(folder) as runner,
        closing(EngineQueue(runner, Tokenizer.read(folder), most_waiting)) as queue,
    ):
        settings = {
            "models": served_names(read_manifest(folder)),
            "defaults": {},
            "api_key": None,
            "most_bytes": 1 << 16,
        }
        service = Service(queue=queue, **settings | changes)
        server = uvicorn.Server(uvicorn.Config(service.app(), log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1", service
        finally:
            server.should_exit = True
            thread.join()
