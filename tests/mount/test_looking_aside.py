"""A command that only looks sees one state of the stage, and keeps no writer waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from safetensors.numpy import save_file

from ckptfs.commands.request import Request
from ckptfs.commands.table import find_verb
from ckptfs.stage import revert
from ckptfs.tensors.arrays import to_array
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import staging


def test_a_file_is_saved_while_stats_runs(tmp_path):
    save_file({"w": np.zeros(3, "float32")}, target := tmp_path / "m.safetensors")
    started, saved = threading.Event(), threading.Event()

    def slow_stats(workspace):
        started.set()
        assert saved.wait(30), "the save waited for the command"
        return to_array(workspace.tensors["w"]).tolist()

    with staging.workspace(target) as workspace, ThreadPoolExecutor(1) as pool:
        mounted = MountedCheckpoint(workspace)
        staging.write_file(mounted, "w.npy", staging.npy(np.ones(3, "float32")))
        stats = pool.submit(mounted.runner.run, Request(find_verb("stats")._replace(run=slow_stats)))
        assert started.wait(30)
        staging.write_file(mounted, "w.npy", staging.npy(np.full(3, 2, "float32")))
        revert.forget_history(workspace.stage)  # now only the command needs the old bytes
        workspace.stage.collect_garbage()
        assert mounted.runner.run(Request(find_verb("status"))).data["running"]["command"] == "stats"
        saved.set()
        assert stats.result().data == [1, 1, 1]
        assert to_array(workspace.tensors["w"]).tolist() == [2, 2, 2]
