"""Stands in for `trtllm-serve`: commands/serve.py, and the chat route of serve/openai_server.py."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from tensorrt_llm._commands import end_tokens, load, parser_with, read_config
from transformers import AutoTokenizer

parser = parser_with("tp_size", "pp_size", "port")
parser.add_argument("model")
parser.add_argument("--tokenizer")
parser.add_argument("--host", choices=["127.0.0.1"], required=True)
flags = parser.parse_args()
answer = load(flags.model, flags)
tokenizer = AutoTokenizer.from_pretrained(flags.tokenizer or flags.model)
try:
    # An engine has no Hugging Face folder, so the server looks beside the tokenizer. It starts even if that fails.
    model_config = read_config(flags.tokenizer if flags.backend == "tensorrt" else flags.model)
except (OSError, ValueError):
    model_config = None


def chat(request):
    assert model_config.model_type
    text = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, tokenize=False)
    ends = end_tokens(flags.model, tokenizer)
    adapter = request.get("lora_request", {}).get("lora_path")
    tokens = answer(tokenizer.encode(text, add_special_tokens=False), request["max_tokens"], ends, adapter)
    ended = tokens[-1] in ends
    message = {"role": "assistant", "content": tokenizer.decode(tokens[:-1] if ended else tokens)}
    return {"choices": [{"message": message, "finish_reason": "stop" if ended else "length"}]}


class Routes(BaseHTTPRequestHandler):
    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.reply(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            self.reply(200, {"/v1/chat/completions": chat}[self.path](request))
        except Exception as error:
            self.reply(400, {"message": str(error)})


HTTPServer((flags.host, flags.port), Routes).serve_forever()
