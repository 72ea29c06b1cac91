"""The baseline: the same questions, asked as an administrator would with pandas.

It knows the one form of input that the benchmark writes, and checks nothing.
"""

import json
import sys

import numpy as np
import pandas as pd

COLUMNS = [
    *("JobID", "User", "Account", "Partition", "QOS", "State", "Submit", "Eligible", "Start"),
    *("End", "ElapsedRaw", "Timelimit", "NNodes", "AllocTRES", "JobName"),
]
WITHIN = 72 * 3600


def load(path):
    jobs = pd.read_csv(path, sep="|", usecols=COLUMNS, dtype={"JobID": str}, quoting=3)
    jobs = jobs[~jobs.JobID.str.contains(".", regex=False)]
    for column in ("Submit", "Eligible", "Start", "End"):
        jobs[column] = pd.to_datetime(jobs[column], format="%Y-%m-%dT%H:%M:%S", errors="coerce")
    jobs = jobs.dropna(subset="Start").drop_duplicates(["JobID", "Start"]).reset_index(drop=True)
    jobs["ready"] = jobs[["Submit", "Eligible"]].max(axis=1)
    jobs["task"] = jobs.JobID.str.extract(r"_(\d+)", expand=False).fillna("")
    gpus = jobs.AllocTRES.str.extract(r"gres/gpu=(\d+)", expand=False).fillna(0).astype(int)
    jobs["node_hours"] = jobs.ElapsedRaw * jobs.NNodes / 3600
    jobs["gpu_hours"] = jobs.ElapsedRaw * gpus / 3600
    jobs["limit"] = pd.to_timedelta(jobs.Timelimit.str.replace("-", " days "), errors="coerce")
    jobs["application"] = jobs.JobName.str.replace(r"\d[\d.]*", "#", regex=True).str.rstrip("_#")
    return jobs


def links(jobs, cut_off):
    repeated = jobs[jobs.duplicated("JobID", keep=False)].sort_values("Start")
    runs = repeated.assign(row=repeated.index).groupby(["JobID", "User", "JobName"])
    following = runs.row.shift(-1).dropna().astype(int).to_dict()
    for likeness in ("JobName", "application"):
        group = jobs.groupby(["User", likeness, "task"], sort=False).ngroup() * 2**36
        ended = (group + seconds(jobs.End))[cut_off & ~jobs.index.isin(following)]
        later = (group + seconds(jobs.ready))[~jobs.index.isin(following.values())]
        ended, later = ended.sort_values(kind="stable"), later.sort_values(kind="stable")
        firsts, stops = later.searchsorted(ended), later.searchsorted(ended + WITHIN, "right")
        free, rows = 0, later.index.to_numpy()
        for row, first, stop in zip(ended.index, firsts, stops, strict=True):
            if (free := max(free, first)) < stop:
                following[row] = rows[free]
                free += 1
    return following


def seconds(times):
    return times.astype("datetime64[s]").astype("int64")


def chain_lengths(following, cut_off):
    for row in following.keys() - following.values():
        rows = [row]
        while rows[-1] in following:
            rows.append(following[rows[-1]])
        if any(cut_off[each] for each in rows):
            yield len(rows)


def floods(jobs):
    short = jobs[(jobs.State == "COMPLETED") & (jobs.ElapsedRaw < 300)]
    days = short.groupby(["User", "application", short.Start.dt.floor("D")]).ElapsedRaw.agg(
        ["size", "sum"]
    )
    days["packed"] = np.ceil(days["sum"] / 3600)
    found = days.groupby(["User", "application"]).sum()
    return found[(found["size"] >= 100) & (found.packed * 2 <= found["size"])]


def main(path):
    jobs = load(path)
    cut_off = jobs.State.isin(["TIMEOUT", "PREEMPTED"])
    timeouts, exposed = jobs[jobs.State == "TIMEOUT"], jobs[cut_off]
    hours = ["node_hours", "gpu_hours"]
    for key in ("application", "User", "Account", "Partition", ["User", "application"]):
        table = exposed.groupby(key)[hours].sum().join(jobs.groupby(key).size().rename("runs"))
        print(table.nlargest(10, "node_hours"), file=sys.stderr)
    print(exposed.groupby(exposed.End.dt.to_period("W"))[hours].sum(), file=sys.stderr)
    usual = jobs.groupby("QOS").limit.median()
    long = jobs[jobs.QOS.isin(usual.index[usual > jobs.limit[jobs.QOS == "normal"].quantile(0.99)])]
    print(long.groupby(["User", "Account", "QOS"]).node_hours.sum().nlargest(10), file=sys.stderr)
    following, flooded = links(jobs, cut_off), floods(jobs)
    figures = {
        "allocations": len(jobs),
        "timeouts": len(timeouts),
        "timeout_node_hours": timeouts.node_hours.sum(),
        "timeout_gpu_hours": timeouts.gpu_hours.sum(),
        "resubmissions.resubmitted": int(exposed.index.isin(following).sum()),
        "resubmissions.chains": len(list(chain_lengths(following, cut_off.to_numpy()))),
        "long_qos.node_hours": long.node_hours.sum(),
        "floods.jobs": int(flooded["size"].sum()),
        "floods.packed_jobs": int(flooded.packed.sum()),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1])
