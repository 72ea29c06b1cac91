# Makes a restored bash follow the new allocation's variables. See allocation.py.

_reprise_follow() {
    local entry name text kept=' '
    local -a old new
    [[ -r $_REPRISE_FOLDER/allocation ]] || return 0
    IFS= read -rd '' text <"$_REPRISE_FOLDER/allocation" || :
    eval "old=($_REPRISE_ALLOCATION) new=($text)"
    for entry in "${old[@]}"; do
        name=${entry%%=*}
        if [[ ${!name+set} && ${!name} == "${entry#*=}" ]]; then
            unset "$name"
        else
            kept+="$name "
        fi
    done
    for entry in "${new[@]}"; do
        name=${entry%%=*}
        [[ ${!name+set} || $kept == *" $name "* ]] || export "$entry"
    done
    export _REPRISE_ALLOCATION=$text
}

_reprise_watch() {
    local text=
    [[ ! -f $0 || ! -r $0 ]] || IFS= read -rd '' text <"$0" || :
    # Functions and subshells need this to inherit the trap. But they would inherit one on RETURN too.
    [[ $text == *trap*RETURN* ]] || set -o functrace
}

# A job that this one submits inherits its variables.
if [[ ${_REPRISE_SLURM_JOB-} && $_REPRISE_SLURM_JOB == "${SLURM_JOB_ID-}" ]]; then
    _reprise_watch
    # The redirection hides it from `set -x`, and the argument leaves $_ as it was.
    trap '{ [[ -e ${_REPRISE_STAMP-/} ]] || _reprise_follow "$_"; } 2>/dev/null' DEBUG
fi
