"""`enginesmith generate`: TensorRT-LLM's `run.py` and `run_hf.py`, for every engine."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli import running
from pipeline.cli.running import flag
from pipeline.errors import InputError

if TYPE_CHECKING:
    from pipeline.runtime.runner import Completion, Prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    given = parser.add_argument_group("input")
    either = given.add_mutually_exclusive_group()
    flag(either, "input_text", nargs="+", default=["What is the capital of France?"], help="one or more prompts")
    flag(either, "input_file", "input_tokens", type=Path, help="token rows in .csv or .npy; or prompts, one a line")
    flag(given, "no_add_special_tokens", action="store_true", help="add no BOS; implied by --model_dir")
    flag(given, "no_prompt_template", action="store_true", help="leave out the chat template")
    flag(given, "prompt_table_path", type=Path, help="prompt tuning: a .npy of [tasks, virtual tokens, hidden]")
    flag(given, "prompt_tasks", help="the task of each prompt, such as 0,1 (default: 0)")
    output = parser.add_argument_group("output")
    flag(output, "output_csv", type=Path, help="write the token rows, instead of printing")
    flag(output, "output_npy", type=Path, help="the same as int32 [batch * beams, tokens]")
    flag(output, "output_logits_npy", type=Path, help="float32 [batch, 1, steps, vocab]; one beam only")
    running.add_running_arguments(parser, new_tokens=64)


def run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.output_csv, arguments.output_npy, arguments.output_logits_npy)):
        path.parent.mkdir(parents=True, exist_ok=True)
    loaded = running.load(arguments)
    tokenizer = loaded.tokenizer
    with loaded.runner as runner:
        sampling = replace(running.sampling(arguments, tokenizer), keep_logits=bool(arguments.output_logits_npy))
        prompts = _prompts(arguments, loaded)
        headings = [f'Input [Text {row}]: "{text}"' for row, (text, _) in enumerate(prompts)]
        if arguments.streaming:
            completions = []
            for row, (_, prompt) in enumerate(prompts):
                runner.check_sampling(sampling, streaming=True)
                print(f'{headings[row]}\nOutput [Text {row} Beam 0]: "', end="")
                printer = running.Printer(tokenizer, arguments.streaming_interval)
                alone = replace(sampling, seed=sampling.seed + row)
                completions += runner.generate([prompt], alone, lambda _, new, show=printer.update: show(new))  # type: ignore[misc]
                printer.finish(completions[row].beams[0])
                print('"')
        else:
            completions = runner.generate([prompt for _, prompt in prompts], sampling)
    if not (arguments.streaming or arguments.output_csv or arguments.output_npy):
        for row, completion in enumerate(completions):
            print(headings[row])
            for beam, answer in enumerate(completion.beams):
                print(f'Output [Text {row} Beam {beam}]: "{tokenizer.decode(answer)}"')
    _write_arrays(arguments, [prompt for _, prompt in prompts], completions, runner.end_ids[0])


def _prompts(arguments: argparse.Namespace, loaded: running.Loaded) -> list[tuple[str, "Prompt"]]:
    """Each prompt, checked, with the text to show for it."""
    from pipeline.runtime.runner import Prompt
    from pipeline.text.prompts import PromptEntry, read_prompts
    from pipeline.text.token_files import read_prompt_table
    from pipeline.text.tokenizing import encode_prompt

    runner = loaded.runner
    tokenizer = loaded.tokenizer
    if arguments.input_file:
        entries = read_prompts(arguments.input_file, runner.end_ids[0])
    else:
        entries = [PromptEntry(f"Text {row}", text=text) for row, text in enumerate(arguments.input_text)]
    virtuals = [None] * len(entries)
    if arguments.prompt_table_path:
        table = read_prompt_table(arguments.prompt_table_path, loaded.hidden_size)
        tasks = [task.strip() for task in (arguments.prompt_tasks or "0").split(",")]
        if not all(task.isdecimal() and int(task) < len(table) for task in tasks):
            raise InputError(f"--prompt_tasks is {arguments.prompt_tasks}.", f"Use numbers from 0 to {len(table) - 1}.")
        virtuals = [table[task] for task in running.one_each(list(map(int, tasks)), len(entries), "--prompt_tasks")]
    elif arguments.prompt_tasks:
        raise InputError("--prompt_tasks needs a table.", "Add --prompt_table_path.")
    chat = bool(tokenizer.chat_template) and not arguments.no_prompt_template
    special = not (arguments.no_add_special_tokens or arguments.model_dir)
    prompts = []
    for entry, uid, virtual in zip(
        entries, running.adapter_uids(arguments, runner, len(entries)), virtuals, strict=True
    ):
        whole = encode_prompt(entry, tokenizer, chat=chat, special_tokens=special)
        prompt = Prompt(running.truncated(whole, arguments.max_input_length, entry.where), uid, virtual)
        runner.check_prompt(prompt, entry.where, arguments.max_output_len)
        prompts.append((entry.text if entry.text and prompt.ids == whole else tokenizer.decode(prompt.ids), prompt))
    return prompts


def _write_arrays(
    arguments: argparse.Namespace, prompts: list["Prompt"], completions: list["Completion"], fill: int
) -> None:
    import numpy as np

    from pipeline.goldens.arrays import filled

    rows = [
        answer if arguments.model_dir else [*prompt.ids, *answer]
        for prompt, completion in zip(prompts, completions, strict=True)
        for answer in completion.beams
    ]
    tokens = filled(rows, fill)[0]
    arrays = {arguments.output_npy: tokens}
    if logits := [completion.logits for completion in completions if completion.logits is not None]:
        steps = max(map(len, logits))
        arrays[arguments.output_logits_npy] = np.stack(
            [np.pad(one, ((0, steps - len(one)), (0, 0))) for one in logits]
        )[:, None]
    if arguments.output_csv:
        np.savetxt(arguments.output_csv, tokens, fmt="%d", delimiter=",")
    for path, array in arrays.items():
        if path:
            with path.open("wb") as file:  # given a name, numpy would add .npy to it
                np.save(file, array)
