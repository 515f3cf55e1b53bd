name: openvino
kv_cache_precision: auto # f32, f16 or u8; auto is f16, f32 at strict precision, or bf16 with that compute
activation_group_size: 0 # off; 32 rounds activations to int8 in groups of that size, on CPUs with VNNI
compute: f32 # or bf16, on CPUs with AVX512-BF16 or AMX
paged_attention: auto # true or false; auto is on where the model and the CPU allow it
