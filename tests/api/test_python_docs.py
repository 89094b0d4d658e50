from tests.support import docs

PAGE = "docs/python.md"


def test_the_examples_run(tmp_path):
    docs.run_page(PAGE, tmp_path, where=lambda block: "mounted(" not in block.text)
    assert (tmp_path / "runs/edited/model.ckpt.index").exists()


def test_the_mounting_example_commits(tmp_path, mount):
    import ckptfs

    docs.run_page(PAGE, tmp_path, where=lambda block: "mounted(" in block.text or "create(" in block.text)
    with ckptfs.open(tmp_path / "runs/tiny") as checkpoint:
        assert checkpoint["head/bias"].tolist() == [0, 0]
