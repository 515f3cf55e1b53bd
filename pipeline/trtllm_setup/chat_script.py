"""Runs under TensorRT-LLM's interpreter, in an engine's folder, and so imports nothing from this project.

`python chat_script.py JOB` starts the server that the JSON file JOB names, on loopback. It posts the job's chat
requests, and replaces the file with the replies. So a container needs no open port.
"""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_HOST = "127.0.0.1"
_REPLY_S = 600
_STOP_S = 30


def _request(port: int, method: str, path: str, body: str | None = None) -> dict[str, Any]:
    with contextlib.closing(http.client.HTTPConnection(_HOST, port, timeout=_REPLY_S)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return {"status": response.status, "text": response.read().decode(errors="replace")}


def _await_health(server: "subprocess.Popen[bytes]", port: int) -> None:
    """Whoever started this script limits the wait."""
    while server.poll() is None:
        with contextlib.suppress(OSError):
            if _request(port, "GET", "/health")["status"] == 200:
                return
        time.sleep(0.2)
    raise SystemExit(1)


def main(path: Path) -> None:
    job = json.loads(path.read_bytes())
    with socket.create_server((_HOST, 0)) as unused:
        port = unused.getsockname()[1]
    server = subprocess.Popen([*job["serve"], "--host", _HOST, "--port", str(port)])
    try:
        _await_health(server, port)
        replies = [_request(port, "POST", "/v1/chat/completions", json.dumps(body)) for body in job["requests"]]
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_S)
        server.kill()
    path.write_text(json.dumps(replies))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
