"""Opening a bundle as whichever kind it is."""

from ckptfs.formats.interface import Location, Options
from ckptfs.formats.tensorflow.bundle import Bundle
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX
from ckptfs.formats.tensorflow.named import BundleCheckpoint, NamedCheckpoint


def open_bundle(location: Location, options: Options) -> BundleCheckpoint:
    bundle = Bundle(location.path(location.anchor).removesuffix(INDEX_SUFFIX), options.verify)
    if options.raw or not bundle.has_graph:
        return NamedCheckpoint(location, bundle, options.raw)
    from ckptfs.formats.tensorflow.objects.checkpoint import ObjectCheckpoint

    return ObjectCheckpoint(location, bundle)
