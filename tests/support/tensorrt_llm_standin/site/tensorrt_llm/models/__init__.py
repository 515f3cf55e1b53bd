from tensorrt_llm._standin import RELEASE, checked, load_source, require, round_weights, save_rank

require(RELEASE < (1, 3), "the converters were removed in 1.3")


class PretrainedModel:
    model_types = ()

    @classmethod
    def from_hugging_face(cls, hf_model_or_dir, **given):
        checked(f"{cls.__name__}.from_hugging_face", given | {"hf_model_or_dir": hf_model_or_dir})
        shard, algorithm = cls(), given["quant_config"].quant_algo
        shard.model, shard.given = load_source(hf_model_or_dir), given
        require(shard.model.config.model_type in cls.model_types, f"{cls.__name__} cannot read this model")
        round_weights(shard.model, algorithm)
        return shard

    def save_checkpoint(self, output_dir, save_config=True):
        quantization = {"quant_algo": self.given["quant_config"].quant_algo, "kv_cache_quant_algo": None}
        save_rank(self.model, output_dir, self.given["dtype"], self.given["mapping"], quantization, save_config)


class LLaMAForCausalLM(PretrainedModel):
    model_types = ("llama", "mistral")


class QWenForCausalLM(PretrainedModel):
    model_types = ("qwen2", "qwen3")


class Phi3ForCausalLM(PretrainedModel):
    model_types = ("phi3",)


class GPTForCausalLM(PretrainedModel):
    model_types = ("gpt2",)


class ChatGLMForCausalLM(PretrainedModel):
    model_types = ("glm",)
