"""The defects that the gate must catch, by kind."""

from functools import partial

from tests.defects.planting import Defect

DECODING = "runtime.decoding"
STATEFUL = "engines.openvino.stateful:StatefulStepper"
PAGED = "engines.openvino.paged:PagedStepper"
PAGES = "engines.openvino.pages:Pages"
COMPILED = "engines.openvino.compiled:CompiledStepper"
GRAPH = "engines.openvino.graph:DecoderGraph"
ATTENTION = "engines.openvino.attention:AttentionWriter"
LLAMA_CPP = "engines.llama_cpp"
TENSORRT_LLM = "engines.tensorrt_llm.runner:TensorRtLlmRunner"
TOKENIZER = "text.tokenizer:Tokenizer"
of_quantization = partial(Defect, blame="quantization")


def after_export(statement):
    """An edit of `pack` that damages the second block just before it is written."""
    line = "tensors, account = "
    damage = f"if layer := model.model.layers._modules.get('1'): {statement}"
    return "quantization.packing:pack", (line, f"{damage}\n        {line}")


def tokenizer_file_with(**fields):
    """An edit of `Tokenizer.write` that replaces fields of tokenizer.json."""
    line = 'write_text(folder / "tokenizer.json", self.backend.to_str())'
    changed = f"json.loads(self.backend.to_str()) | {fields}"
    return line, f'import json; write_json(folder / "tokenizer.json", {changed})'


# fmt: off
GENERATION = [
    Defect("padding is attended to", "openvino", "build", f"{ATTENTION}._attention_mask",
           ("(self.writer.mask, ints(0))", "(self.writer.mask, ints(7))"), "generation.stateful"),
    Defect("the graph does not follow beam_idx", "openvino", "build", "engines.openvino.writer:Writer.state",
           ("self.beams, ints(0))", "ops.subtract(self.beams, self.beams), ints(0))"), "generation.stateful"),
    Defect("a row reads its neighbour's pages", "openvino", "golden", f"{PAGES}._take",
           ("for table in self.tables for", "for table in self.tables[-1:] for"), "generation.batch"),
    Defect("beams write to one page", "openvino", "golden", f"{PAGES}.reorder",
           ("parent in parents[:row]", "False"), "generation.beams"),
    Defect("positions of a row count from its neighbours", "stateful", "golden", f"{STATEFUL}._infer",
           ("self._mask.sum(1, keepdims=True)", "self._mask.shape[1]"), "generation.batch"),
    Defect("beams keep the first beam's cache", "stateful", "golden", f"{STATEFUL}.reorder",
           ("self._parents[list(parents)]", "self._parents[[0] * len(parents)]"), "generation.beams"),
    Defect("argmin for argmax", "openvino", "golden", f"{DECODING}:_SingleSearch.advance",
           ("scores.argmax()", "scores.argmin()"), "generation.greedy"),
    Defect("the second best token is picked", "openvino", "golden", f"{DECODING}:_SingleSearch.advance",
           ("scores.argmax()", "scores.argsort()[-2]"), "generation.greedy"),
    Defect("end tokens are ignored", "openvino", "golden", f"{DECODING}:_Search.is_over",
           ("answer[-1] in self.end_ids", "False"), "generation.endings"),
    Defect("only the first end token counts", "openvino", "golden", f"{DECODING}:_Search.is_over",
           ("in self.end_ids", "in self.end_ids[:1]"), "generation.endings"),
    Defect("answers stop a token early", "openvino", "golden", f"{DECODING}:_Search.is_over",
           ("len(answer) >=", "len(answer) + 1 >="), "generation.endings"),
    Defect("another token is fed back than was said", "openvino", "golden", f"{DECODING}:decode",
           ("[[token] for", "[[token ^ 1] for"), "generation.decode"),
    Defect("a finished row keeps its place in the cache", "openvino", "golden", f"{DECODING}:decode",
           ("first + parent for", "len(parents) + parent for"), "generation.batch"),
    Defect("beams are ranked worst first", "openvino", "golden", f"{DECODING}:_BeamSearch.answers",
           ("in self.finished", "in self.finished[::-1]"), "generation.beams"),
    Defect("a beam's score forgets its past", "openvino", "golden", f"{DECODING}:_BeamSearch.advance",
           ("np.float32(score)", "np.float32(0)"), "generation.beams"),
    Defect("top_k is ignored", "openvino", "golden", f"{DECODING}:_SingleSearch._draw",
           ("self.sampling.top_k or len(scores)", "len(scores)"), "generation.sampling"),
    Defect("the repetition penalty is inverted", "openvino", "golden", f"{DECODING}:_penalised",
           ("seen < 0", "seen > 0"), "generation.sampling"),
    Defect("top_p does not add up", "openvino", "golden", f"{DECODING}:_SingleSearch._draw",
           ("probs.cumsum()", "probs"), "generation.sampling"),
    Defect("top_p is always greedy", "openvino", "golden", f"{DECODING}:_SingleSearch._draw",
           ("np.searchsorted(probs.cumsum(), self.sampling.top_p)", "0"), "generation.seeds"),
    Defect("beams ignore bad words", "openvino", "golden", f"{DECODING}:_BeamSearch.advance",
           ("_penalised(row, self.prompt, answer, self.sampling)", "row"), "generation.beam_sets"),
    Defect("every row is streamed as the first", "openvino", "golden", f"{DECODING}:decode",
           ("on_tokens(index,", "on_tokens(0,"), "generation.endings"),
    Defect("only the first stop word counts", "openvino", "golden", f"{DECODING}:_Search.is_over",
           ("self.sampling.stop_words", "self.sampling.stop_words[:1]"), "generation.rows"),
    Defect("the widest beam search is refused", "openvino", "golden", "runtime.runner:Runner.check_sampling",
           ("sampling.num_beams > self", "sampling.num_beams >= self"), "generation.beams"),
    Defect("the chunks of a long batch are swapped", "llama_cpp", "golden", f"{LLAMA_CPP}.runner:LlamaStepper._decode",
           ("np.concatenate(parts)", "np.concatenate(parts[::-1])"), "generation.batch"),
    Defect("decoding is given other tokens than prefill", "llama_cpp", "golden",
           f"{LLAMA_CPP}.runner:LlamaStepper._append",
           ("(token, position,", "(token ^ (len(tokens) == 1 and start > 0), position,"), "generation.decode"),
    Defect("a new beam lacks the start of its prompt", "llama_cpp", "golden", f"{LLAMA_CPP}.context:Context.copy",
           ("-1, -1", "2, -1"), "generation.beams"),
    Defect("beams share one slot", "aoti", "golden", "engines.aoti.cache:KvCache.reorder",
           ("free.pop() if source in self.slots else source", "source"), "generation.beams"),
    Defect("earlier requests leave tokens in the cache", "aoti", "golden", "engines.aoti.cache:KvCache.start",
           ("self._sinks: dict[int, Tensor] = {}",
            "self.lengths[0] = 2 * (self.__dict__.setdefault('uses', []).append(0) or len(self.uses) > 30)"),
           "generation.state"),
    Defect("the rows of a batch are swapped", "tensorrt_llm", "golden", f"{TENSORRT_LLM}._generate",
           ("return completions", "return completions[::-1]"), "generation.batch"),
    Defect("a greedy request is sampled", "tensorrt_llm", "golden", f"{TENSORRT_LLM}._request",
           ('settings["top_k"] = 1', 'settings |= {"top_k": 20, "seed": 0}'), "generation.greedy"),
]
TEXT = [
    Defect("the tokenizer lowers the case", "openvino", "quantize", f"{TOKENIZER}.write",
           tokenizer_file_with(normalizer={"type": "Lowercase"}), "text.ids"),
    Defect("the special tokens are split", "openvino", "quantize", f"{TOKENIZER}.write",
           tokenizer_file_with(added_tokens=[]), "text.ids"),
    Defect("the decoder is lost", "openvino", "quantize", f"{TOKENIZER}.write",
           tokenizer_file_with(decoder=None), "text.decoding"),
    Defect("the chat template is changed", "openvino", "quantize", f"{TOKENIZER}.write",
           (": self.templates}", ": self.templates.replace('assistant', 'bot')}"), "text.template"),
    Defect("a chat does not ask for an answer", "openvino", "golden", f"{TOKENIZER}.render",
           ("add_generation_prompt=answer", "add_generation_prompt=False"), "text.template"),
    Defect("the manifest names another end token", "openvino", "build", "engines.building:build_engine",
           ("end_ids=info.end_ids", "end_ids=(5,)"), "text.end_tokens"),
    Defect("the GGUF file has no chat template", "llama_cpp", "build", f"{LLAMA_CPP}.vocabulary:Vocabulary.write",
           ("writer.add_chat_template(tokenizer.templates)", "pass"), "text.embedded"),
    Defect("the GGUF file starts a prompt otherwise", "llama_cpp", "build",
           f"{LLAMA_CPP}.vocabulary:Vocabulary._write_special",
           ("add_add_bos_token(starts)", "add_add_bos_token(not starts)"), "text.embedded"),
    Defect("the prompt template is ignored", "merged", "tokenize", "text.tokenizer_import:configured_tokenizer",
           (".with_template(settings.prompt_template)", ""), "text.template"),
]
FAR_POSITIONS = [
    Defect("positions stop counting at 200", "openvino", "golden", f"{PAGED}._infer",
           ("pages.lengths)), np.int64)", "pages.lengths)), np.int64).clip(max=200)"), "far."),
    Defect("attention reaches back 128 tokens", "stateful", "build", f"{ATTENTION}._attention_mask",
           ("if window:", "if window := 128:"), "far."),
    Defect("a long text is refused", "llama_cpp", "golden", f"{LLAMA_CPP}.runner:LlamaStepper._append",
           ("self._window and end > self._window", "end > 200"), "far"),
    Defect("the cache wraps round", "aoti", "golden", "engines.aoti.runner:AotiStepper._feed",
           ("positions[None] + cache.shift", "positions[None] % 160"), "far."),
]
WEIGHTS = [
    of_quantization("a layer's output is lost", "openvino", "calibrate",
                    *after_export("layer.mlp.down_proj.weight.zero_()"), "weights.modules"),
    of_quantization("one row of a layer is lost", "openvino", "calibrate",
                    *after_export("layer.mlp.up_proj.weight[3].zero_()"), "weights.modules"),
    of_quantization("a norm is off by a twentieth", "openvino", "calibrate",
                    *after_export("layer.input_layernorm.weight.mul_(1.05)"), "weights.modules"),
    of_quantization("the head is rounded down", "openvino", "quantize", "quantization.head:_to_nearest",
                    ("scaled.round()", "scaled.floor()"), "weights.modules"),
    of_quantization("the checkpoint has another RoPE base", "openvino", "calibrate",
                    "quantization.portable:portable_config",
                    ('rope = dict(config.get("rope_parameters") or {})',
                     'rope = config["rope_parameters"] = config["rope_parameters"] | {"rope_theta": 5200.0}; '
                     "rope = dict(rope)"), "weights.config"),
    Defect("the reader swaps the nibbles", "openvino", "build", "checkpoints.linear:unpack_int4",
           ("((signed << 4) >> 4, signed >> 4)", "(signed >> 4, (signed << 4) >> 4)"), "weights.modules"),
    Defect("the graph subtracts a layer's MLP", "openvino", "build", f"{GRAPH}._block",
           ("writer.norm(fed,", "writer.norm(ops.negative(fed) if layer else fed,"), "engine.kl"),
    Defect("the rows of q and k are not reordered", "llama_cpp", "build", f"{LLAMA_CPP}.folding:RowGains._row_order",
           ('role not in ("q", "k")', "True"), "engine.kl"),
    Defect("llama.cpp quantizes a file without a layer", "gguf_type", "build", f"{LLAMA_CPP}.tensors:add_linear",
           ("(*rows, -1), float_type", '(*rows, -1) * (name != "blk.1.ffn_down"), float_type'), "weights.engine"),
    Defect("llama.cpp quantizes a file without a row", "gguf_type", "build", f"{LLAMA_CPP}.tensors:_float_bytes",
           (".contiguous()", '.contiguous().clone(); narrow[:1] *= name != "blk.1.ffn_up.weight"'),
           "weights.engine"),
    Defect("llama.cpp is asked for another type", "gguf_type", "build", f"{LLAMA_CPP}.build:build",
           ("options.gguf_type,\n", '"Q4_1",\n'), "weights.type"),
]
SEARCH = [
    of_quantization("smoothing reaches no norm", "auto", "calibrate", "quantization.smoothing:fold_into_norm",
                    ("norm.offset) * factors", "norm.offset) * 1"), "weights.modules"),
    of_quantization("GPTQ loses a column", "gptq", "calibrate", "quantization.gptq:_integers",
                    ("    return integers", "    integers[:, -1] = 0\n    return integers"), "weights.modules"),
    of_quantization("the search is too hopeful", "auto", "quantize", "quantization.choosing:_search",
                    ("KL_MARGIN * knapsack.losses", "knapsack.losses / 3"), "budget.kl"),
    Defect("the fifth bits are in another order", "auto", "build", f"{LLAMA_CPP}.tensors:_blocks",
           ('bitorder="little"', 'bitorder="big"'), "engine.kl"),
]
ADAPTERS = [
    Defect("the adapter is dropped", "openvino", "golden", f"{COMPILED}._choose",
           ("self._adapters[adapter]", "self._adapters[BASE]"), "adapters.0."),
    Defect("the adapter stays on for the base model", "openvino", "golden", f"{COMPILED}._choose",
           ("adapter != self._adapter", "self._adapter is None or adapter > self._adapter"), "generation.state"),
    Defect("the adapter is a tenth too weak", "openvino", "golden", "models.lora:read_adapter",
           ("np.float32(gain)", "np.float32(0.9 * gain)"), "adapters.0.effect"),
    Defect("the adapter's keys are dropped", "llama_cpp", "build", f"{LLAMA_CPP}.adapters:convert_adapters",
           ("if delta :=", 'if role != "k" and (delta := adapter.delta(block.linears[role])):  #'), "adapters.0."),
    of_quantization("an adapter is not merged", "merged", "calibrate", "models.adapting:merge_parts",
                    ("merge_and_unload()", "unload()"), "adapters.merged"),
    Defect("requests lose their adapter", "tensorrt_llm", "golden", f"{TENSORRT_LLM}._request",
           ('"adapter": prompt.adapter', '"adapter": BASE'), "adapters.0."),
]
SWAP = "a, b = list(layer.block_sparse_moe.experts.children())[1:3]; a._modules, b._modules = b._modules, a._modules"
EXPERTS = [
    of_quantization("two experts are swapped in the checkpoint", "experts", "calibrate", *after_export(SWAP),
                    "weights.modules"),
    of_quantization("a layer has its neighbour's router", "experts", "calibrate", "quantization.blocks:quantize_blocks",
                    ("part = model.load(index)",
                     "part = model.load(index); part.view.get_submodule(part.name).block_sparse_moe.router = "
                     "model.load(0).view.model.layers[0].block_sparse_moe.router"), "weights.modules"),
    Defect("the router takes one expert too few", "experts", "build", "engines.openvino.experts:_route",
           ("floats(router.gain)", "floats([1] * (router.chosen - 1) + [0])"), "engine.kl"),
    Defect("the experts' weights are not normalized", "experts", "build", "engines.openvino.experts:_route",
           ("if router.normalize:", "if False:"), "engine.kl"),
    Defect("two experts are swapped in the engine", "experts", "build", "checkpoints.reader:Checkpoint.routed",
           ("in experts.routed:", "in map(experts.expert, (1, 0, *range(2, experts.count))):"), "engine.kl"),
    Defect("the GGUF file has a router upside down", "gguf_experts", "build", f"{LLAMA_CPP}.build:_write_block",
           ("checkpoint.module(experts.router.scores.module)",
            "checkpoint.module(experts.router.scores.module).rows(torch.arange(experts.count).flip(0))"), "engine.kl"),
    Defect("two experts are swapped in the GGUF file", "gguf_experts", "build", "checkpoints.reader:Checkpoint.routed",
           ("in experts.routed:", "in map(experts.expert, (1, 0, *range(2, experts.count))):"), "engine.kl"),
]
# fmt: on
DEFECTS = [*GENERATION, *TEXT, *FAR_POSITIONS, *WEIGHTS, *SEARCH, *ADAPTERS, *EXPERTS]
