"""Win32 calls that the standard library lacks."""

import ctypes
import os
import sys
from ctypes import wintypes

assert sys.platform == "win32"

_FILE_READ_ATTRIBUTES, _FILE_SHARE_ALL, _OPEN_EXISTING = 0x80, 7, 3
_FILE_FLAG_BACKUP_SEMANTICS = 0x02000000  # allows opening a directory
_FILE_BASIC_INFO_CLASS = 0
_UNIX_EPOCH_TICKS = 116_444_736_000_000_000  # a tick is 100 ns, counted from 1601

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = wintypes.HANDLE


class _FileBasicInfo(ctypes.Structure):
    _fields_ = (
        ("CreationTime", ctypes.c_int64),
        ("LastAccessTime", ctypes.c_int64),
        ("LastWriteTime", ctypes.c_int64),
        ("ChangeTime", ctypes.c_int64),
        ("FileAttributes", wintypes.DWORD),
    )


def get_change_time_ns(path: str | os.PathLike[str]) -> int:
    """Return the last data or metadata change of `path`, in nanoseconds since the Unix epoch.

    Returns 0 on a file system that does not record it, such as FAT. Raises OSError.
    """
    handle = wintypes.HANDLE(
        _kernel32.CreateFileW(
            os.fspath(path), _FILE_READ_ATTRIBUTES, _FILE_SHARE_ALL, None, _OPEN_EXISTING,
            _FILE_FLAG_BACKUP_SEMANTICS, None,
        )
    )  # fmt: skip
    if handle.value == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    info = _FileBasicInfo()
    try:
        if not _kernel32.GetFileInformationByHandleEx(
            handle, _FILE_BASIC_INFO_CLASS, ctypes.byref(info), ctypes.sizeof(info)
        ):
            raise ctypes.WinError(ctypes.get_last_error())
    finally:
        _kernel32.CloseHandle(handle)
    return max(info.ChangeTime - _UNIX_EPOCH_TICKS, 0) * 100
