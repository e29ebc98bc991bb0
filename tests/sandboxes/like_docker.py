"""Run a command under what Docker's default profile refuses: like_docker.py root|user COMMAND..."""

import errno
import os
import sys
from pathlib import Path

import pyseccomp as seccomp

# From moby/profiles (seccomp/default.json) and moby/moby (oci/caps/defaults.go).
REFUSED = (
    "unshare setns mount umount2 pivot_root fsopen fsconfig fsmount fspick move_mount open_tree "
    "mount_setattr sethostname setdomainname pidfd_getfd kcmp process_madvise bpf perf_event_open "
    "add_key request_key keyctl io_uring_setup userfaultfd fanotify_init open_by_handle_at "
    "get_mempolicy set_mempolicy mbind move_pages migrate_pages"
)
NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
CAPABILITIES = (
    "chown dac_override fsetid fowner mknod net_raw setgid setuid setfcap setpcap "
    "net_bind_service sys_chroot kill audit_write"
)
USER = 54321


def refuse():
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for name in REFUSED.split():
        rules.add_rule(seccomp.ERRNO(errno.EPERM), name)
    for flag in NAMESPACES:
        has_flag = seccomp.Arg(0, seccomp.MASKED_EQ, flag, flag)
        rules.add_rule(seccomp.ERRNO(errno.EPERM), "clone", has_flag)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    rules.load()


def opened_to_all(command):
    """This Python may be in root's home. Only it is shown, and only to this command."""
    base = Path(sys.base_prefix)
    closed = [folder for folder in base.parents if not folder.stat().st_mode & 0o001]
    if not closed:
        return command
    mounts = ["--dev-bind", "/", "/", "--tmpfs", str(closed[-1])]
    for folder in reversed(base.parents[: base.parents.index(closed[-1])]):
        mounts += ["--dir", str(folder)]
    return ["bwrap", "--die-with-parent", *mounts, "--ro-bind", str(base), str(base), *command]


if __name__ == "__main__":
    who, *command = sys.argv[1:]
    if who == "root":
        kept = ",".join(f"+{name}" for name in CAPABILITIES.split())
        command = ["setpriv", f"--bounding-set=-all,{kept}", "--inh-caps=-all", *command]
    if who == "user" and os.geteuid() == 0:
        become = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        command = opened_to_all([*become, sys.executable, __file__, "user", *command])
    else:
        refuse()
    os.execvp(command[0], command)
