"""The number that a system call gets for each error."""

import errno

from ckptfs import errors

_NUMBERS: dict[type[BaseException], int] = {
    errors.NotFound: errno.ENOENT,
    errors.AlreadyExists: errno.EEXIST,
    errors.NotADirectory: errno.ENOTDIR,
    errors.IsADirectory: errno.EISDIR,
    errors.NotEmpty: errno.ENOTEMPTY,
    errors.UsageError: errno.EINVAL,
    errors.InvalidName: errno.EINVAL,
    errors.InvalidArray: errno.EINVAL,
    errors.Refused: errno.EINVAL,
    errors.Stale: errno.ESTALE,
    errors.ReadOnly: errno.EROFS,
    errors.Frozen: errno.EPERM,
    errors.Busy: errno.EBUSY,
    # Not EINTR, after which Python would write the command again.
    errors.Cancelled: errno.ECANCELED,
    errors.Unavailable: errno.EOPNOTSUPP,
}
# Others would say something false about the file in the mount.
_PASSED_ON = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EXDEV)


def errno_of(error: BaseException) -> int:
    if isinstance(error, errors.StorageError | OSError) and error.errno in _PASSED_ON:
        return error.errno
    return next((_NUMBERS[kind] for kind in type(error).__mro__ if kind in _NUMBERS), errno.EIO)
