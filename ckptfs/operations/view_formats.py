"""The formats that any checkpoint can be viewed as. `ckptfs mount` needs their names, and must not wait for readers."""

# Each with the name that its loaders look for in a directory.
VIEW_FORMATS = {"safetensors": "model.safetensors", "tensorflow": "model.ckpt", "pytorch": "pytorch_model.bin"}
