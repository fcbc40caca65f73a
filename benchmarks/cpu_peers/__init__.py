"""Mixtures and quantised weights on the CPU, beside llama.cpp, kt-kernel, `grouped_mm` and ONNX Runtime."""
