name: tensorrt_llm
backend: auto # tensorrt (up to 1.2) or pytorch (from 1.2); auto is tensorrt where the install has it
command: [.venv-tensorrt-llm/bin/python] # its Python, or a container command; $ENGINESMITH_TENSORRT_LLM replaces it
tensor_parallel: 1
pipeline_parallel: 1
max_num_tokens: auto # of all prompts in one step; auto is a full batch, up to 8192
max_lora_rank: auto # auto is the largest rank among the adapters

# The tensorrt backend only
gemm_plugin: auto # auto, a dtype, fp8, nvfp4 or disable
gpt_attention_plugin: auto # auto or a dtype
lora_plugin: auto # auto or a dtype; it is built in only with run-time adapters
context_fmha: auto # true or false; auto is true, except at strict precision and for ChatGLM-6B
paged_kv_cache: true
remove_input_padding: true
context_logits: true # evaluate needs them; they slow prefill
max_prompt_embedding_table_size: 0 # virtual tokens of a full batch
timing_cache: artifacts/.timing # a folder that keeps kernel choices from build to build, or null
mpirun: [mpirun, --allow-run-as-root] # starts the ranks; their number is added
build_flags: {} # other flags of trtllm-build, as in {multiple_profiles: enable}

# The pytorch backend only
llm_args: {} # other arguments of LLM, as in {enable_chunked_prefill: true}
