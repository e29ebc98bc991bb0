"""A program that confines a supervisor with no namespaces, and outlives all that it starts.

    keeper.py SETTINGS_AS_JSON COMMAND...

It stays outside the confinement. Orphans are handed to it, so every process of the sandbox is its
descendant. It ends them all when the supervisor ends, at SIGTERM, or when the trainer dies.
It imports nothing of ours, so that it starts fast.
"""

import ctypes
import json
import os
import signal
import sys

_SET_PDEATHSIG = 1
_SET_SECCOMP = 22
_SET_CHILD_SUBREAPER = 36
_SET_NO_NEW_PRIVS = 38
_FILTER_MODE = 2
_LANDLOCK_RESTRICT_SELF = 446  # The same on every architecture that we run on.
_INSTRUCTION_BYTES = 8
_SWEEPS = 1000


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def descendants(pid: int) -> list[int]:
    """Each before its own children."""
    found = [pid]
    for parent in found:
        try:
            for thread in os.listdir(f"/proc/{parent}/task"):  # noqa: PTH208
                with open(f"/proc/{parent}/task/{thread}/children") as children:  # noqa: PTH123
                    found += map(int, children.read().split())
        except (FileNotFoundError, ProcessLookupError):
            continue  # It has just ended, and its children are the keeper's now.
    return found[1:]


def kill_descendants(keeper: int, spare: int = 0) -> None:
    """They are stopped first, so that none can fork into the room that a killed one leaves."""
    stopped: set[int] = set()
    for _ in range(_SWEEPS):
        new = set(descendants(keeper)) - stopped - {spare}
        if not new:
            break
        _signal_all(new, signal.SIGSTOP)
        stopped |= new
    _signal_all(stopped, signal.SIGKILL)


def _signal_all(pids: set[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            continue


def _call(name: str, *arguments: object) -> None:
    words = [ctypes.c_ulong(own) if isinstance(own, int) else own for own in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*words):
        raise OSError(f"{name} {arguments[0]}: {os.strerror(ctypes.get_errno())}")


def _become_supervisor(settings: dict, command: list[str]) -> None:
    if settings["root"]:
        os.chroot(settings["root"])
    os.chdir(settings["workdir"])
    user = settings["user"]
    if user:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    _call("prctl", _SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if settings["ruleset"]:
        _call("syscall", _LANDLOCK_RESTRICT_SELF, settings["ruleset"], 0)
        os.close(settings["ruleset"])
    code = bytes.fromhex(settings["filter"])
    program = _Filter(len(code) // _INSTRUCTION_BYTES, code)
    _call("prctl", _SET_SECCOMP, _FILTER_MODE, ctypes.byref(program), 0, 0)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for folder in settings["variables"]["PATH"].split(":"):
        if os.access(f"{folder}/{command[0]}", os.X_OK):
            os.execve(f"{folder}/{command[0]}", command, settings["variables"])
    raise OSError(f"there is no {command[0]}")


def _has_ended(supervisor: int) -> bool:
    """It also collects the orphans that have ended."""
    while True:
        pid, _ = os.waitpid(-1, os.WNOHANG)
        if pid in (0, supervisor):
            return pid == supervisor


def main(settings: dict, command: list[str]) -> None:
    """Start the supervisor, wait, and leave no process behind."""
    awaited = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _call("prctl", _SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    supervisor = os.fork()
    if not supervisor:
        _become_supervisor(settings, command)
    os.close(0)  # The trainer must see the control socket close when the supervisor ends.
    while signal.sigwait(awaited) == signal.SIGCHLD and not _has_ended(supervisor):
        pass
    while True:
        kill_descendants(os.getpid())
        try:
            os.wait()
        except ChildProcessError:
            return


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]), sys.argv[2:])
    except OSError as failure:
        sys.exit(str(failure))
