"""Writing a model as files that transformers, timm or an ONNX runtime opens without vitscope, and checking them."""
