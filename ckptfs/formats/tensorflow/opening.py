"""Opening a bundle as whichever kind it is."""

from ckptfs.formats.interface import Location, Options
from ckptfs.formats.tensorflow.bundle import Bundle
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX
from ckptfs.formats.tensorflow.named import NamedCheckpoint


def open_bundle(location: Location, options: Options) -> NamedCheckpoint:
    return NamedCheckpoint(location, Bundle(location.path(location.anchor).removesuffix(INDEX_SUFFIX), options.verify))
