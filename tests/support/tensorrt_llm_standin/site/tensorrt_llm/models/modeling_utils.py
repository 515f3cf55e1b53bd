from tensorrt_llm._standin import record_type

QuantConfig = record_type("QuantConfig", quant_algo=None)
