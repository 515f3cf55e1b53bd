"""A tokenizer that is not ours."""

from collections.abc import Callable
from dataclasses import dataclass

# Model-written. Another program's tokenizer is held to ours on these.
SAMPLES = {
    "English": "The engine's builder didn't stop; THEY'LL run it over the river, twice.",
    "numbers": "In 2024, 1234567 parts cost $3.50 each (or 0x1F%).",
    "several blanks before a number": "each   12",
    "code": "def f(x):\n\tif x:\r\n        return [x,  x]   # done\n\n\n",
    "accents": "Où est la façade? Größe, año, Việt.",
    "combining marks": "cafe\u0301 and A\u030angstro\u0308m",
    "Cyrillic and Greek": "Река течёт на север. Το ποτάμι κυλά.",
    "Arabic and Hindi": "النهر يجري شمالا. नदी उत्तर की ओर बहती है।",
    "Chinese, Japanese and Korean": "你好，世界。川は北へ流れる。강은 북쪽으로 흐른다.",
    "emoji": "ok 🙂👍🏽 ☃️",
    "a leading space": " the stone",
}


@dataclass(frozen=True)
class EmbeddedText:
    """The tokenizer inside an engine's own file, which other programs use in place of ours."""

    encode: Callable[[str], list[int]] | None  # without special tokens; None where it is known to differ
    empty_prompt: list[int]  # the special tokens that it puts around a plain prompt
    chat_template: str | None
    ends_answers: Callable[[int], bool]
    most_end_ids: int  # that the file has room for
