# A permutation test on a socket cluster, whose workers are orphans that read R's temporary folder.
library(parallel)
rounds <- 50 * as.integer(commandArgs(trailingOnly = TRUE)[1])
cars <- tempfile()
saveRDS(mtcars, cars)
cluster <- makeCluster(2)
clusterSetRNGStream(cluster, 1)
table <- file("slopes.csv", "w")
for (round in seq_len(rounds)) {
  slopes <- parSapply(cluster, 1:250, function(i, path) {
    coef(lm(sample(mpg) ~ wt + hp, readRDS(path)))[["wt"]]
  }, cars)
  writeLines(sprintf("%d,%.17g", round, slopes), table)
  flush(table)
  cat(round, sd(slopes), "\n")
}
close(table)
stopCluster(cluster)
