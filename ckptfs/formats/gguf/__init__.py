"""GGUF, the format of llama.cpp: one file, or a model split into numbered parts."""
