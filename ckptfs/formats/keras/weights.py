"""An HDF5 file's datasets as tensors by key. The file stands alone, or is the weights of a .keras archive."""

from dataclasses import replace
from functools import cached_property

from ckptfs.errors import FormatError
from ckptfs.formats.keras import WEIGHTS_MEMBER, accounting
from ckptfs.formats.keras.datasets import read_tensors
from ckptfs.formats.keras.hdf5 import Hdf5File
from ckptfs.formats.zip import is_zip
from ckptfs.formats.zip.archive import Archive
from ckptfs.storage import File
from ckptfs.tensors.ranges import Range
from ckptfs.text import some


class Weights:
    def __init__(self, file: File, verify: bool, probes: bool = True) -> None:
        self.archive = Archive(file, verify) if is_zip(file) else None
        member = self.archive.members.get(WEIGHTS_MEMBER) if self.archive else None
        # One checksum covers all of an archive's weights. Listing them does not wait for it.
        self.contents = member.data() if member else file
        self._unchecked = member.unchecked() if member else file
        try:
            self.hdf5 = hdf5 = Hdf5File(self._unchecked, file.path, probes)
            with hdf5.reading():
                self.tensors = read_tensors(hdf5, self.contents)
        except FormatError:
            self.contents.verify()
            raise

    def verify(self) -> None:
        """For a rewrite, which would give damage a fresh checksum. So it checks even if reads do not."""
        member = self.archive.members.get(WEIGHTS_MEMBER) if self.archive else None
        (replace(member, verify=True).data() if member and not member.verify else self.contents).verify()

    @cached_property
    def unaccounted(self) -> list[str]:
        name = f"{self.hdf5.path}: {WEIGHTS_MEMBER} in it" if self.archive else self.hdf5.path
        # An archive's checksum covers its groups, and a rewrite verifies that.
        found = accounting.unaccounted(name, self._unchecked, {} if self.archive else self.hdf5.names.unchecked)
        if found and not self.archive:  # a node that seems lost may be one of the other groups'
            found = accounting.unaccounted(name, self._unchecked, self.hdf5.names.groups)
        if overlong := self.hdf5.names.overlong:
            found.append(f"{name}: has more bytes than the shape uses in {some(overlong)}")
        return [*(self.archive.unaccounted if self.archive else ()), *found]

    @cached_property
    def sharing_bytes(self) -> set[str]:
        """Names of one dataset, or datasets that overlap in a damaged file."""
        ranges = [(t.data.start, t.data.size, key) for key, t in self.tensors.items() if isinstance(t.data, Range)]
        sharing: set[str] = set()
        reached, furthest = 0, ""
        for start, size, key in sorted(ranges):
            if start < reached:
                sharing |= {key, furthest}
            reached, furthest = max((reached, furthest), (start + size, key))
        return sharing
