# The first process of a sandbox. Each command gets a bash of its own, so nothing that a command does to its shell
# (exit, exec, an open quote, closed descriptors) can reach this loop. session.sh carries the state between them.
#
# Standard input is a socket. In: a length, a newline, a command. Out: "ready", then an exit code for each command.
# With the word "fresh" after its length, a command neither gets the state nor leaves any.
# The line "stop" kills everything that the commands have started. SIGUSR1 only wakes this loop to look for that line:
# bash can handle a signal late, and one that killed might hit the next command.
state=$1 session=$2 memory_kb=$3 processes=$4 file_kb=$5 private_folder=$6
groups=()

kill_commands() {
    if (($$ == 1)); then
        # Only as process 1 does -1 mean "this sandbox". It succeeds until the last process is gone.
        while kill -KILL -1; do :; done
    elif ((${#groups[@]})); then
        kill -KILL -- "${groups[@]}"
    fi
}

forget_finished_groups() {
    local index
    for index in "${!groups[@]}"; do kill -0 -- "${groups[index]}" || unset 'groups[index]'; done
}

trap 'woken=yes' USR1
if [[ $private_folder ]]; then
    # A dying trainer can send SIGTERM once for each of its threads, and a second must not cut the clean-up short.
    trap 'trap "" TERM PIPE; kill_commands; rm -rf -- "$private_folder"; exit' TERM PIPE EXIT
fi
umask 022
exec 2>/dev/null
echo ready >&0

while read -r request fresh; do
    if [[ $request == stop ]]; then
        kill_commands
        continue
    fi
    LC_ALL=C read -r -N "$request" command || break
    cd -- "$PWD" && unset OLDPWD # An overlay is mounted here after this loop has started.
    set -m # Each command leads a process group.
    (
        # The limits bind the command and not this loop, which must always be able to fork.
        ulimit -c 0 -d "$memory_kb" ${processes:+-u "$processes"} ${file_kb:+-f "$file_kb"}
        [[ ! $fresh ]] || exec bash --norc -c -- "$command"
        # Written each time, because the last command may have deleted them.
        printf '%s' "$session" >"$state/session.sh"
        echo --sort=path >"$RIPGREP_CONFIG_PATH"
        BASH_ENV=$state/session.sh exec bash --norc -c -- "$command"
    ) </dev/null 2>&1 &
    set +m
    groups+=("-$!")
    # 138 is 128 + SIGUSR1: the signal can end the wait before its trap has run.
    while woken=; wait "$!"; exit_code=$?; [[ $woken ]] || { ((exit_code == 138)) && kill -0 "$!"; }; do
        if read -t 0; then kill_commands; fi
    done
    ((exit_code >= 0)) || exit_code=137 # Woken just as it collects a killed command, bash loses the status.
    echo "$exit_code" >&0
    forget_finished_groups
done
