"""Runs stages in forks of one process that has already imported torch, transformers and ModelOpt.

On a tiny model those imports are nearly all of a stage's time. `pipeline` itself is not preloaded, so each stage still
runs the project's own copy in a process of its own.

    warm_python.py serve SOCKET          until standard input closes
    warm_python.py call SOCKET ARGS...   as `python ARGS...`
"""

import json
import os
import socket
import sys


def serve(address):
    import runpy
    import select
    import signal
    import traceback

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        print("ready", flush=True)
        import modelopt.torch.export
        import modelopt.torch.quantization  # noqa: F401
        import peft  # noqa: F401
        from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
            connection, _ = server.accept()
            if os.fork():
                connection.close()
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
            cwd, environment, arguments = json.loads(connection.makefile().readline())
            for target, descriptor in enumerate(descriptors):
                os.dup2(descriptor, target)
            os.chdir(cwd)
            os.environ.clear()
            os.environ.update(environment)
            sys.path[:1], sys.argv = [cwd, *filter(None, environment.get("PYTHONPATH", "").split(":"))], arguments[1:]
            status = 1
            try:
                runpy.run_module(arguments[1], run_name="__main__")
            except SystemExit as exit:
                status = exit.code
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush()
            connection.sendall(bytes([status]))
            os._exit(0)


def call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([os.getcwd(), dict(os.environ), arguments]).encode() + b"\n")
        sys.exit((connection.recv(1) or b"\1")[0])


if __name__ == "__main__":
    {"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])
