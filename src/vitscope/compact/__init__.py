"""qZACH-ViT: a tiny classifier that shows its evidence, trained for INT8 and shipped as ONNX."""
