#!/bin/bash
#SBATCH --job-name=warm --time=10 --mem=4G
# sbatch warm.sh MODEL: load the model once, and keep the loaded worker as the job "warm".
set -eu
log=warm-$SLURM_JOB_ID.log
: >"$log"
# The worker's input is a pipe that stays open and empty, so the checkpoint finds it waiting.
{
    until grep -qx ready "$log"; do sleep 0.2; done
    reprise checkpoint warm --stop >&2
} | reprise run --name warm --fresh -- python worker.py "$1" 2>>"$log" || [ $? = 85 ]
