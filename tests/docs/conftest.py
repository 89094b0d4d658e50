import shutil

import pytest

from tests.support import docs


@pytest.fixture(scope="session")
def example_checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    docs.run_page("docs/commands.md", directory, where=lambda block: block.kind == "python")
    return directory


@pytest.fixture
def examples(example_checkpoints, tmp_path):
    """A directory with a fresh copy of the checkpoints that the end of docs/commands.md makes."""
    return shutil.copytree(example_checkpoints, tmp_path, dirs_exist_ok=True)
