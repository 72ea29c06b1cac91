import sys

import dask.array
from dask.distributed import Client

if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        for seed in range(60 * int(sys.argv[1])):
            numbers = dask.array.random.default_rng(seed).integers(
                99, size=(1500, 1500), chunks=500
            )
            print(seed, ((numbers + numbers.T) ** 2).sum().compute())
