"""A model as files that transformers, timm or an ONNX runtime opens without vitscope. Each is read back and checked."""
