Rscript permutations.R "$@"
