"""A program that lays TARGET, a tmpfs in the sandbox of PID, over the folder LOWER.

    mount_overlay.py PID LOWER TARGET

bubblewrap's own --overlay is missing before 0.11, and can't cap the size of the upper layer. This
runs apart from the trainer because only a process with one thread may join a user namespace.
"""

import ctypes
import fcntl
import os
import sys

_NS_GET_USERNS = 0xB701
_NOSUID_NODEV = 2 | 4
_MNT_DETACH = 2


def main(pid: str, lower: str, target: str) -> None:
    """Join the sandbox's user and mount namespaces, mount the overlay, and hide `lower`."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(name: str, *arguments: object) -> None:
        if getattr(libc, name)(*arguments):
            raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")

    mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    call("setns", fcntl.ioctl(mounts, _NS_GET_USERNS), 0)
    call("setns", mounts, 0)
    upper = f"{target}/upper"
    work = f"{target}/work"
    for folder in (upper, work):
        os.mkdir(folder)  # noqa: PTH102 - pathlib would double the start-up
    try:
        os.setxattr(work, "user.probe", b"")
    except OSError as error:
        # The mount would succeed, but a deleted folder could not be made again.
        raise OSError("tmpfs has no extended attributes before Linux 6.6") from error
    options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
    flags = ctypes.c_ulong(_NOSUID_NODEV)
    call("mount", b"overlay", target.encode(), b"overlay", flags, options.encode())
    call("umount2", lower.encode(), _MNT_DETACH)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as failure:
        sys.exit(str(failure))
