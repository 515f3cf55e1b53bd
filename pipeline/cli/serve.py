"""`enginesmith serve`: an engine behind the OpenAI API, for trials and small deployments."""

import argparse
import ipaddress
import os
import socket
from contextlib import closing

import uvicorn

from pipeline.cli.choosing import API_KEY_VARIABLE, add_engine_arguments, chosen_engine
from pipeline.cli.running import flag, number
from pipeline.console import log
from pipeline.engines.opening import open_engine
from pipeline.errors import InputError
from pipeline.manifest import read_manifest
from pipeline.serving.names import served_names
from pipeline.serving.queueing import EngineQueue
from pipeline.serving.server import Service
from pipeline.sources.sampling_defaults import sampling_defaults
from pipeline.text.tokenizer import Tokenizer

_GRACE_S = 5  # for the answers under way, when it is told to end


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser.add_mutually_exclusive_group())
    flag(parser, "host", default="127.0.0.1", help="(default: %(default)s, which only this machine can reach)")
    flag(parser, "port", type=number(int, 0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")
    flag(parser, "api_key", help=f"which every request must have (default: ${API_KEY_VARIABLE}, or none)")
    flag(parser, "max_queue", type=number(int, 0), default=64, help="requests that may wait (default: %(default)s)")
    flag(parser, "max_request_kb", type=number(int, 1), default=1024, help="(default: %(default)s)")
    flag(parser, "threads", type=number(int, 1), help="for an engine on a CPU (default: its engine.threads)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.api_key == "":
        raise InputError("--api_key is empty.", "Give a key, or leave the flag out.")
    folder = chosen_engine(arguments)
    models = served_names(read_manifest(folder))
    tokenizer = Tokenizer.read(folder)
    tokenizer.today = None
    key = arguments.api_key or os.environ.get(API_KEY_VARIABLE)
    with (
        _listen(arguments.host, arguments.port) as listener,
        open_engine(folder, threads=arguments.threads) as runner,
        closing(EngineQueue(runner, tokenizer, arguments.max_queue)) as queue,
    ):
        service = Service(
            queue=queue,
            models=models,
            defaults=sampling_defaults(folder),
            api_key=key,
            most_bytes=1024 * arguments.max_request_kb,
        )
        address, port = listener.getsockname()[:2]
        if not key and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach %s can use this server. Give --api_key.", address)
        host = f"[{address}]" if ":" in address else address
        print(f"Serving {', '.join(models)} at http://{host}:{port}/v1", flush=True)
        config = uvicorn.Config(service.app(), log_config=None, timeout_graceful_shutdown=_GRACE_S)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Before the engine is loaded, which can take long."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}", "Give another --port or --host.") from error
