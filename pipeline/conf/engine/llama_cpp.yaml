name: llama_cpp
gguf_type: null # one of llama.cpp's own types, such as Q4_K_M, in place of ModelOpt; needs quantize=none
importance_matrix: true # for gguf_type: weighs each column by the calibration text, quantize.calib
flash_attention: auto # true or false; auto is on, except at strict precision
