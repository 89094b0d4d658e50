"""What `torch.save` writes: a pickle of any object, and apart from it the storages that its tensors are views of."""
