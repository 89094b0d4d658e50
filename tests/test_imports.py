"""The shape of the package's imports. The order of its layers is checked by `make lint`."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count. The error lists the circle."""
    graph = grimp.build_graph("ckptfs", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "ckptfs.formats.discovery.steps" in imports["ckptfs.formats"]  # it is inside a function
    TopologicalSorter(imports).prepare()
