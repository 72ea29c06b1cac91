"""The array is large enough that joblib hands it to its workers as a file in /dev/shm."""

import csv
import sys

import numpy as np
from joblib import Parallel, delayed


def resample(data, seed):
    assert isinstance(data, np.memmap)
    sample = np.random.default_rng(seed).choice(data, len(data))
    return seed, *np.quantile(sample, [0.05, 0.5, 0.95]).tolist()


data = np.random.default_rng(0).lognormal(size=500_000)
tasks = (delayed(resample)(data, seed) for seed in range(600 * int(sys.argv[1])))
with open("quantiles.csv", "w", buffering=1, newline="") as table:
    for row in Parallel(n_jobs=2, return_as="generator")(tasks):
        csv.writer(table).writerow(row)
        print(*row)
