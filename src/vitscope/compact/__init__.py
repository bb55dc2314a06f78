"""qZACH-ViT: a tiny classifier that shows its evidence, is trained for INT8, and is exported as ONNX."""
