from ckptfs.cli.main import program
from tests.support import docs

PAGE = "docs/commands.md"


def test_the_examples_run(tmp_path):
    docs.run_page(PAGE, tmp_path)
    assert (tmp_path / "weights.safetensors").exists()


def test_every_command_is_in_the_first_table():
    overview = (docs.ROOT / PAGE).read_text().partition("\n## ")[0]
    assert [name for name in program.list_commands(None) if f"`{name}`" not in overview] == []
