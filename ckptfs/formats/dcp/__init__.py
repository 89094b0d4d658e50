"""torch.distributed.checkpoint (DCP): a directory in which each rank has saved its chunks of the tensors."""
