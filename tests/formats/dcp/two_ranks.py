"""A program that saves checkpoints from two real ranks into the directory that it is given."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def save_all(directory):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    cuts = {
        "rows": (torch.randn(7, 3), Shard(0)),
        "columns": (torch.randn(4, 5).bfloat16(), Shard(1)),
        "middle": (torch.arange(30).reshape(2, 5, 3), Shard(1)),
        "one_row": (torch.randn(1, 4), Shard(0)),
        "large": (torch.randn(601, 500), Shard(0)),
        "everywhere": (torch.randn(3, 2), Replicate()),
    }
    state = {key: distribute_tensor(value, mesh, [cut]) for key, (value, cut) in cuts.items()}
    plain = {"scalar": torch.tensor(2.5), "turned": torch.randn(3, 4).t(), "empty": torch.zeros(0, 3)}
    torch.save({key: value for key, (value, _) in cuts.items()} | plain, f"{directory}/whole-{dist.get_rank()}.pt")
    dcp.save(state | plain, checkpoint_id=f"{directory}/cut")
    dcp.save(state | plain, checkpoint_id=f"{directory}/per_rank", use_collectives=False)
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"{directory}/slices", save_distributed=True))

    layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(3))
    model = fully_shard(torch.nn.Sequential(*layers), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments, "epoch": 3}, checkpoint_id=f"{directory}/trained")

    # Every rank has all of this, so they share out the writing, and the index lists one rank's after the other's.
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3, bias=False) for name in "abcd"})
    optimizer = torch.optim.Adam(model.parameters())
    sum(number * weight.sum() for number, weight in enumerate(model.parameters(), 1)).backward()
    optimizer.step()
    dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=f"{directory}/numbered")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    child = os.fork()  # which spares importing PyTorch twice
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=int(not child), world_size=2)
    save_all(sys.argv[1])
    dist.barrier()
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
