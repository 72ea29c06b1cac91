"""Results go into one HDF5 file, which is changed in place."""

import sys

import h5py
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

with h5py.File("scores.h5", "w") as file:
    scores = file.create_dataset("scores", (0, 20), "f8", maxshape=(None, 20), track_times=False)
    for seed in range(60 * int(sys.argv[1])):
        inputs, labels = make_classification(1000, random_state=seed)
        forest = RandomForestClassifier(30, n_jobs=2, random_state=seed).fit(inputs, labels)
        scores.resize(seed + 1, 0)
        scores[seed] = forest.feature_importances_
        file.flush()
        print(seed, forest.score(inputs, labels))
