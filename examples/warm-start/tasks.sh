#!/bin/bash
#SBATCH --job-name=tasks --time=1:00:00 --mem=4G
# sbatch tasks.sh TASKS RESULTS: one line of RESULTS for each of TASKS, however many limits it takes.
exec reprise run --from warm <"$1" >"$2"
