"""What the kernel refuses a restricted sandbox: system calls by seccomp, and files by Landlock."""

import errno
import functools
import os
import socket
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import py_landlock as landlock
from py_landlock import AccessFs

from sandboxes.errors import SandboxError

# The versions of Landlock's interface from which it guards each of these.
GUARDS_TRUNCATION = 3
GUARDS_SIGNALS = 6
_HANDLED = {1: 2**13 - 1, 2: 2**14 - 1, 3: 2**15 - 1}
_READ = AccessFs.EXECUTE | AccessFs.READ_FILE | AccessFs.READ_DIR
_OF_A_FILE = AccessFs.EXECUTE | AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE

_ALWAYS_REFUSED = {
    "the network, and the sockets of the host's services": "socket socketcall",
    "ways around this filter": "io_uring_setup io_uring_enter io_uring_register",
    "other processes": "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp",
    "what all processes share": "add_key request_key keyctl shmget shmat shmctl semget semop "
    "semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink syslog",
    "watching others' files": "inotify_add_watch fanotify_init",
    "privileges": "unshare setns mount chroot pivot_root bpf perf_event_open userfaultfd",
}
# Each takes a process first, and 0 is the caller.
_ONLY_ON_ITSELF = (
    "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr "
    "migrate_pages move_pages"
)
_SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"
# Landlock does not guard what a file's owner may do to it without opening it.
_ATTRIBUTES = (
    "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat setxattr lsetxattr fsetxattr "
    "setxattrat removexattr lremovexattr fremovexattr removexattrat"
)
_TIMES = "utime utimes futimesat utimensat"
_NEWER_THAN_LIBSECCOMP = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}
_CLONE_NEWUSER = 0x10000000
_LOW_WORD = 0xFFFFFFFF
_F_SETOWN = (8, 15)  # They name the process that a descriptor signals.
_FIOSETOWN = (0x8901, 0x8902)


@functools.cache
def landlock_version() -> int:
    """0 where the kernel has none, or a container refuses it."""
    try:
        return int(landlock.get_abi_version())
    except landlock.LandlockError:
        return 0


@functools.cache
def system_call_filter(*, signals: bool, attributes: bool) -> bytes:
    """A seccomp program. The flags allow what is safe only with some other protection."""
    seccomp = _libseccomp()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def refuse(names: str, *conditions: object, answer: int = errno.EPERM) -> None:
        for name in names.split():
            call = _NEWER_THAN_LIBSECCOMP.get(name, name)
            rules.add_rule(seccomp.ERRNO(answer), call, *conditions)

    def equals(place: int, value: int, mask: int = _LOW_WORD) -> object:
        return seccomp.Arg(place, seccomp.MASKED_EQ, mask, value)

    refuse(" ".join(_ALWAYS_REFUSED.values()))
    refuse("socketpair", equals(1, socket.SOCK_DGRAM, 0xF))  # It could send to any address.
    refuse("socketpair", equals(1, socket.SOCK_RAW, 0xF))
    refuse("clone", equals(0, _CLONE_NEWUSER, _CLONE_NEWUSER))
    refuse("clone3", answer=errno.ENOSYS)  # Its flags can't be seen. The C library then uses clone.
    refuse(_ONLY_ON_ITSELF, seccomp.Arg(0, seccomp.NE, 0))
    refuse("setpriority ioprio_set", seccomp.Arg(1, seccomp.NE, 0))
    refuse("setpriority", equals(0, os.PRIO_USER))
    refuse("ioprio_set", equals(0, 3))  # All of a user's processes.
    if not signals:
        refuse(_SIGNALS)
        for command in _F_SETOWN:
            refuse("fcntl", equals(1, command))
        for request in _FIOSETOWN:
            refuse("ioctl", equals(1, request))
    if not attributes:
        refuse(_ATTRIBUTES)
        refuse(_TIMES, answer=0)  # Or `touch` would fail in /tmp.
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


@contextmanager
def ruleset(
    readable: Collection[Path], writable: Collection[Path], hidden: Collection[Path] = ()
) -> Iterator[int]:
    """The descriptor of a Landlock ruleset that allows these, and no other file."""
    version = landlock_version()
    handled = _HANDLED[min(version, GUARDS_TRUNCATION)]
    scoped = landlock.Scope.SIGNAL if version >= GUARDS_SIGNALS else 0
    around_hidden = {parent for path in hidden for parent in path.resolve().parents}
    really_hidden = {path.resolve() for path in hidden}

    def allow(path: Path, access: int) -> None:
        place = os.open(path, os.O_PATH)
        try:
            possible = handled if path.is_dir() else handled & _OF_A_FILE
            landlock.add_rule(rules, landlock.PathBeneathAttr(access & possible, place))
        finally:
            os.close(place)

    def allow_reading(path: Path) -> None:
        # A rule can't leave anything out, so a folder around what is hidden is allowed in parts.
        if path in around_hidden:
            allow(path, AccessFs.READ_DIR)
            for entry in path.iterdir():
                if not entry.is_symlink():
                    allow_reading(entry)
        elif path not in really_hidden:
            allow(path, _READ)

    try:
        rules = landlock.create_ruleset(landlock.RulesetAttr(handled, 0, scoped))
        try:
            for path in {path.resolve() for path in readable}:
                allow_reading(path)
            for path in writable:
                allow(path, handled & ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK))
            yield rules
        finally:
            os.close(rules)
    except landlock.LandlockError as error:
        raise SandboxError(f"Landlock refuses the sandbox's rules: {error}") from error


def _libseccomp() -> ModuleType:
    try:
        import pyseccomp
    except (RuntimeError, OSError) as error:
        raise SandboxError(
            f"libseccomp can't be loaded ({error}). Install it with `apt-get install libseccomp2`."
        ) from error
    return pyseccomp
