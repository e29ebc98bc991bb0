# Read by each command's bash before the command: take up the last one's state, and leave ours when we exit.
__state=${BASH_ENV%/*}/state.sh
unset BASH_ENV

__save_state() {
    local __options=$SHELLOPTS __name __names __kept=() IFS=$' \t\n'
    builtin set +aeuvxC -B
    builtin eval '__names=(' '"${!'{{A..Z},{a..z},_}'@}"' ')'
    for __name in "${__names[@]}"; do
        case $__name in
        # These belong to bash, or to this file.
        BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK | EPOCH*TIME | EPOCHSECONDS | EUID | FUNCNAME) ;;
        GROUPS | HISTCMD | IFS | LINENO | PIPESTATUS | PPID | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM) ;;
        UID | _ | __state | __options | __name | __names | __kept) ;;
        *) __kept+=("$__name") ;;
        esac
    done
    {
        builtin printf 'builtin cd -- %q\n' "$PWD"
        builtin echo 'unset OLDPWD HOME LC_ALL PAGER PATH RIPGREP_CONFIG_PATH TERM TMPDIR TZ'
        builtin declare -p "${__kept[@]}"
        builtin umask -p
        builtin shopt -p dotglob expand_aliases extglob globstar nocaseglob nullglob
        builtin unset -f __save_state
        builtin declare -f
        builtin alias -p
        for __name in allexport errexit noclobber noglob nounset pipefail; do
            [[ :$__options: != *:$__name:* ]] || builtin echo "builtin set -o $__name"
        done
    } >"$__state"
}

shopt -s expand_aliases
trap '{ __save_state; } 2>/dev/null' EXIT
[[ ! -f $__state ]] || . "$__state" 2>/dev/null
