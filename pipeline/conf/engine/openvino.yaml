name: openvino
kv_cache_precision: auto # f32, f16 or u8; auto is f16, or f32 at strict precision
activation_group_size: 0 # off; 32 rounds activations to int8 in groups of that size, on CPUs with kernels for it
paged_attention: auto # true or false; auto is on where the model and the CPU allow it
