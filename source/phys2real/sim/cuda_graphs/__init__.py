"""Running a function of tensors without its Python: as a CUDA graph, or on the CPU as a list of operators."""
