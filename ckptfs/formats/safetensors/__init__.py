"""safetensors: one file, or shards and the JSON index that maps tensors to them."""
