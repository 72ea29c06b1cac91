# Makes a restored bash follow the new allocation's variables (see allocation.py), and keeps the
# stand-in srun ahead of Slurm's.

_reprise_follow() {
    local entry name text kept=' '
    local -a old new
    [[ ! -e ${_REPRISE_STAMP-/} && -r $_REPRISE_FOLDER/allocation ]] || return 0
    IFS= read -rd '' text <"$_REPRISE_FOLDER/allocation" || :
    eval "old=($_REPRISE_ALLOCATION) new=($text)"
    for entry in "${old[@]}"; do
        name=${entry%%=*}
        if [[ ${!name+set} && ${!name} == "${entry#*=}" ]]; then
            unset "$name" || : # It is read-only.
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

# `module load slurm` and /etc/profile put Slurm's own folder first.
_reprise_lead() {
    local folder rest=${PATH-}:
    while [[ $rest ]]; do
        folder=${rest%%:*} rest=${rest#*:}
        [[ $folder != "$_REPRISE_FOLDER/bin" ]] || break
        if [[ -x $folder/srun ]]; then
            printf -v PATH %s "$_REPRISE_FOLDER/bin:$PATH" || :
            break
        fi
    done
    _reprise_path=${PATH-}
}

_reprise_mend() {
    _reprise_follow
    _reprise_lead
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
    trap '{ [[ -e ${_REPRISE_STAMP-/} && ${PATH-} == "${_reprise_path-}" ]] ||'\
' _reprise_mend "$_"; } 2>/dev/null' DEBUG
fi
