"""Training with rsl-rl: the teacher, the adaptation ensemble, the baselines, and their export to ONNX."""
