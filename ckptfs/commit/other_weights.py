"""The same model in other files of its directory, which a commit in place leaves as they are."""

from ckptfs import storage
from ckptfs.commit.plan import Plan
from ckptfs.formats.discovery.side_files import is_model_directory, model_name
from ckptfs.formats.interface import Location
from ckptfs.messages import Message, phrase
from ckptfs.text import some


def unreached_weights(location: Location, plan: Plan) -> list[str]:
    """A warning if a loader would take them instead, or would read them with a configuration that has changed."""
    own = model_name(location.anchor)
    if not (plan.changes and own and not own.stem.startswith("adapter") and is_model_directory(location)):
        return []
    others = {
        file: name
        for file in sorted(storage.list_directory(location.directory))
        if file != location.anchor and (name := model_name(file)) and not name.stem.startswith("adapter")
    }
    way_out = phrase("Move it away, or use: `commit --to DIR/`")
    if first := [f for f in others if others[f].variant == own.variant and _rank(f) < _rank(location.anchor)]:
        return [Message(some(first), f"keeps the old weights, and a loader takes it before {location.anchor}", way_out)]
    if others and "config.json" in plan.sides.files:
        return [Message(some(others), "keeps the old weights, which the new config.json may not fit", way_out)]
    return []


def _rank(file: str) -> tuple[bool, bool, bool]:
    """transformers looks for safetensors and then PyTorch, and for a lone file before an index."""
    return ".safetensors" not in file, ".bin" not in file, file.endswith(".json")
