"""Imports torch and transformers once, and forks a process for each `launch.py`: 30 ms a start instead of 5 s."""

import contextlib
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import traceback
from pathlib import Path

from pipeline.console import quiet_libraries


def run(root, descriptors, argv, folder, environment):
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.executable = argv, str(root / "python")
    version = root / os.environ.get("STANDIN_VERSION", "1.2.1")
    sys.path[:0] = [os.path.dirname(argv[0]), str(Path(__file__).parent / "site"), str(version)]
    sys.modules.pop("pynvml", None)
    # A fork spoils torch's thread pool. Make the new one now, before a loader's threads can race to do so.
    sys.modules["torch"].set_num_threads(1)
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def supervise(root, client):
    """The script and its launcher end together, whichever goes first."""
    descriptors = socket.recv_fds(client, 1, 3)[1]
    job = marshal.load(client.makefile("rb"))
    ended, alive = os.pipe()
    if not (child := os.fork()):
        client.close()
        status = run(root, descriptors, *job)
        sys.stdout.flush()
        os._exit(status)
    for descriptor in (*descriptors, alive):
        os.close(descriptor)
    if ended not in select.select([ended, client], [], [])[0]:
        os.kill(child, signal.SIGKILL)
    client.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())


def main(root):
    quiet_libraries()
    import torch
    import transformers

    torch.set_num_threads(1)
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Glm"):
        getattr(transformers, f"{family}ForCausalLM")
    assert transformers.GPT2LMHeadModel and transformers.AutoTokenizer
    gc.freeze()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(root / "socket"))
        server.listen()
        print("ready", flush=True)
        while 0 not in select.select([0, server], [], [])[0]:  # stdin closes with the tests
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            with server.accept()[0] as client:
                if not os.fork():
                    try:
                        supervise(root, client)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)
