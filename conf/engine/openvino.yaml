name: openvino
kv_cache_precision: auto # f32, f16 or u8; auto is f16, or f32 at strict precision
activation_group_size: auto # activations are quantized to int8 in groups of this size; 0 is off, as at strict precision
