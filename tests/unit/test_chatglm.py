"""Our ChatGLM2/3 against the makers' own code.

The numbers are what their `modeling_chatglm.py` and `tokenization_chatglm.py` (THUDM/ChatGLM3, commit b0b4e8ac) gave
under transformers 4.30.2 for the files of `tiny.make_model(folder, "chatglm")`. Version 2's prompt was written out in
its format and encoded by the same tokenizer.
"""

import numpy as np
import pytest

from pipeline.runtime.runner import Prompt, Sampling
from pipeline.text.tokenizer_import import end_ids, import_tokenizer
from tests.support import tiny

TEXT = Prompt(tiny.token_rows([24], seed=3)[0])
TOP_TOKENS = "24 339 117 204 304 336 266 43 162 17 319 69 3 244 164 163 259 225 292 343 259 150 91 259"
FIRST_LOGITS = {
    0: [-1.7845, 1.2596, 0.3137, -1.074, 2.7696, -0.9744],
    11: [0.5233, 1.1952, -0.5158, 0.576, 1.6594, -0.5111],
    23: [-1.326, 0.6456, -0.5515, -0.0487, -1.0475, 1.3855],
}
GREEDY = "259 125 330 181 156 196 259 144 360 353"
ENCODED = {
    "The river runs north.": "361 363 315 343 278 295 306 315 317 310 329",
    "你好 世界 é  two\nlines": "361 363 315 355 356 315 354 357 315 198 172 315 264 335 318 13 320 322 269 324",
    " philosophy": "361 363 315 315 115 325 322 320 318 324 318 115 274",
}
CHAT = [
    {"role": "user", "content": "why stone"},
    {"role": "assistant", "content": "cold light"},
    {"role": "user", "content": "你好"},
]
CHAT_3 = "361 363 366 315 13 288 313 367 315 13 312 291 366 315 13 315 355 356 367"
CHAT_2 = (
    "361 363 315 94 339 318 268 323 315 52 96 13 13 359 353 335 274 313 13 13 358 353 337 292 291 13 13 "
    "94 339 318 268 323 315 53 96 13 13 359 353 355 356 13 13 358 353"
)


def ids(text):
    return [int(word) for word in text.split()]


def test_logits_and_greedy_tokens_equal_the_makers(zoo):
    runner = zoo.original(zoo.model("chatglm"))
    logits = runner.score(TEXT)
    assert logits.argmax(-1).tolist() == ids(TOP_TOKENS)
    for position, expected in FIRST_LOGITS.items():
        np.testing.assert_allclose(logits[position, :6], expected, atol=2e-4)
    assert runner.generate([TEXT], Sampling(max_new_tokens=10))[0].beams == [ids(GREEDY)]


@pytest.mark.parametrize("text", ENCODED)
def test_text_is_encoded_as_by_the_makers(zoo, text):
    assert import_tokenizer(zoo.model("chatglm")).encode(text) == ids(ENCODED[text])


def test_prompt_formats_and_end_tokens_equal_the_makers(zoo):
    tokenizer = import_tokenizer(zoo.model("chatglm"))
    assert tokenizer.encode_chat(CHAT) == ids(CHAT_3)
    assert tokenizer.with_template("chatglm2").encode_chat(CHAT) == ids(CHAT_2)
    assert end_ids(zoo.model("chatglm"), tokenizer) == (2, 366, 368)
