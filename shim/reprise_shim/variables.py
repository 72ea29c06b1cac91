"""Which of a job's variables a person has set."""

import re
from collections.abc import Mapping

_NOT_THE_PERSONS = {
    "shell": r"_ SHLVL (OLD)?PWD PS[0-4] PROMPT\w* HIST\w* BASH\w* BASH_FUNC_.* ENV FPATH ZDOTDIR",
    "terminal": (
        r"(COLOR)?TERM(_\w*|CAP|INFO\w*)? COLUMNS LINES COLORFGBG \w*LS_?COLORS LESS\w* "
        r"EDITOR VISUAL BROWSER \w*DISPLAY XAUTHORITY WINDOW(ID|PATH)? TMUX\w* STY ZELLIJ\w* "
        r"(VSCODE|KITTY|KONSOLE|ITERM|VTE|WT|WEZTERM|ALACRITTY|GNOME|STARSHIP|JPY|JUPYTER\w*)_\w* "
        r"\w*_ASKPASS\w* \w*PAGER \w*_TTY"
    ),
    "login": (
        r"HOME USER(NAME)? LOGNAME SHELL MAIL HOST(NAME)? (MAN|INFO)?PATH LANG(UAGE)? LC_\w* "
        r"(SSH|XDG|DBUS|SUDO|MOTD|SELINUX|SYSTEMD|MEMORY_PRESSURE)_\w* KRB5CCNAME INVOCATION_ID "
        r"JOURNAL_STREAM NOTIFY_SOCKET MANAGERPID CONDA_SHLVL"
    ),
    "modules": r"_ModuleTable\w* _*LMOD_\w* __MODULES_\w* \w*_modshare _LMFILES_ _CE_\w*",
    "scheduler": (
        r"_?(SLURM|SLURMD|SBATCH|SRUN|SALLOC|PMI|PMIX|HYDRA|I_MPI_HYDRA|PBS|SLINGSHOT)_\w* "
        r"\w*_MCA_plm_slurm_args \w*_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK "
        r"ENVIRONMENT TMP(DIR)? TEMP MASTER_(ADDR|PORT)"
    ),
    "container": r"(APPTAINER|SINGULARITY)_CONTAINER",  # An unpacked image's path is ever new.
    "Reprise": r"_?REPRISE_\w*",
}
_PATTERN = re.compile("|".join(" ".join(_NOT_THE_PERSONS.values()).split()))


def set_by_person(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _PATTERN.fullmatch(name)}
