"""Training directories, written by the trainers' own libraries."""

import os

import numpy as np

from tests.support import cli
from tests.support.tf_oracle import tensorflow


class Trainer:
    """A CheckpointManager whose variable `w` is filled with the step's number."""

    def __init__(self, directory, max_to_keep=None):
        tf = tensorflow()
        self.w, self.count = tf.Variable(np.full(3, -1, np.float32)), tf.Variable(-1, dtype=tf.int64)
        self.checkpoint = tf.train.Checkpoint(w=self.w, count=self.count)
        self.manager = tf.train.CheckpointManager(self.checkpoint, str(directory), max_to_keep)

    def save(self, *steps):
        for step in steps:
            self.w.assign(np.full(3, step, np.float32))
            self.count.assign(step)
            self.manager.save(step)


def managed(directory, *steps):
    Trainer(directory).save(*steps)
    return directory


def resumed_step(directory):
    trainer = Trainer(directory)
    trainer.checkpoint.restore(trainer.manager.latest_checkpoint).assert_consumed()
    assert os.path.dirname(trainer.manager.latest_checkpoint) == str(directory)
    return int(trainer.count)


def saved_by_tf1(directory, *steps, name="model.ckpt", **options):
    """Given an absolute path, the Saver writes absolute paths into the state file."""
    tf = tensorflow().compat.v1
    directory.mkdir(exist_ok=True)
    with tf.Graph().as_default(), tf.Session() as session:
        w = tf.Variable(np.zeros(3, np.float32), name="w")
        saver = tf.train.Saver(max_to_keep=100, **options)
        for step in steps:
            w.load(np.full(3, step, np.float32), session)
            saver.save(session, str(directory / name), step)
    return directory


def state_of(directory):
    return tensorflow().train.get_checkpoint_state(str(directory))


def listed(directory):
    return [os.path.relpath(path, directory) for path in state_of(directory).all_model_checkpoint_paths]


def safetensors_at(directory, *names, value=0.0):
    from safetensors.numpy import save_file

    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        save_file({"w": np.full(3, value, np.float32)}, directory / name)
    return directory


def steps(directory, *flags):
    return {row["name"]: row for row in cli.data("steps", directory, *flags)}


def contents(directory):
    """Every file and link under it."""
    return {
        str(path.relative_to(directory)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in directory.rglob("*")
        if path.is_symlink() or path.is_file()
    }
