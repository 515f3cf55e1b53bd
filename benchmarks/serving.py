"""`enginesmith serve` under load: whether answers equal those given alone, and whether memory stays level.

python benchmarks/serving.py ENGINE [--requests 1000] [--clients 16] [--new-tokens 4]
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import openai
import psutil

from pipeline.evaluation.generation import TEXT

_PARTS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=4)
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "pipeline", "serve", "--engine_dir", arguments.engine, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="none", max_retries=0)
            measure(client, psutil.Process(server.pid), arguments)
        finally:
            server.terminate()


def measure(client: openai.OpenAI, server: psutil.Process, arguments: argparse.Namespace) -> None:
    models = [model.id for model in client.models.list()]
    words = TEXT.split()

    def ask(number: int) -> str:
        """Requests differ in their model, prompt and length, and in whether they sample or stream."""
        request = {
            "model": models[number % len(models)],
            "prompt": " ".join(words[4 * number :][: 1 + number % 7]),
            "max_tokens": arguments.new_tokens,
            "temperature": float(number % 5 == 0),
            "seed": number,
        }
        if number % 3:
            return client.completions.create(**request).choices[0].text
        return "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))

    alone = [ask(number) for number in range(2 * arguments.clients)]
    numbers = cycle(range(len(alone)))
    with ThreadPoolExecutor(arguments.clients) as pool:
        for _ in range(_PARTS):
            part = list(islice(numbers, arguments.requests // _PARTS))
            start = time.perf_counter()
            equal = sum(text == alone[number] for number, text in zip(part, pool.map(ask, part), strict=True))
            seconds = time.perf_counter() - start
            print(f"{equal} of {len(part)} as alone, in {seconds:.0f} s; {server.memory_info().rss / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
