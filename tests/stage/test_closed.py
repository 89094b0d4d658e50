"""Only `ckptfs/stage/` knows what a stage is made of, so that its layers and its journal cannot get out of step."""

import ast
from pathlib import Path

import ckptfs
from ckptfs.stage.stage import Stage

PACKAGE = Path(ckptfs.__file__).parent


def uses_of(fields, source):
    """Each `stage.FIELD`, where the stage is anything whose name ends in "stage" or "fork"."""
    for node in ast.walk(ast.parse(source)):
        is_field = isinstance(node, ast.Attribute) and node.attr in fields
        if is_field and ast.unparse(node.value).removesuffix("()").endswith(("stage", "fork")):
            yield ast.unparse(node)


def test_nothing_outside_the_package_touches_a_field_of_the_stage(tmp_path):
    stage = Stage.temporary(str(tmp_path))
    fields = {*vars(stage), "originals"}
    stage.close()
    assert len([*uses_of(fields, "self._stage.overlay = workspace.stage.fork().loose; stage.stale")]) == 2
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "stage"]
    assert [(path.name, use) for path in outside for use in uses_of(fields, path.read_text())] == []
