from functools import partial

from tests.support.kinds import KINDS, ORBAX, every_kind
from tests.support.model import KernelDriver, VfsDriver, run_model


def test_long_runs_of_random_calls_agree_with_the_model(tmp_path):
    run_model(KINDS["tensorflow"], tmp_path, VfsDriver, examples=25, steps=50)


@every_kind
def test_every_format_commits_what_random_calls_made(tmp_path, kind):
    run_model(kind, tmp_path, VfsDriver, examples=10, steps=30)


def test_orbax_restores_what_random_calls_made(tmp_path):
    run_model(ORBAX, tmp_path, VfsDriver, examples=6, steps=30)


def test_random_calls_through_the_kernel_agree_with_the_model(tmp_path, mount):
    run_model(KINDS["npz"], tmp_path, partial(KernelDriver, mount=mount), examples=3, steps=30)
