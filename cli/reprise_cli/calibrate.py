"""`reprise calibrate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from reprise_cli import options, report
from reprise_cli.options import Text, flag
from reprise_core.settings import load_settings
from reprise_proto.units import format_duration, format_size

if TYPE_CHECKING:
    from reprise_advisor.calibration import Calibration


def calibrate(
    name: Annotated[Text, typer.Argument(help="A job whose real size to use.")] = None,
    model_size: Annotated[Text, flag("SIZE", "Of the weights, such as 140GB.")] = None,
    parameters: Annotated[Text, flag("COUNT", "Such as 70B, at two bytes each.")] = None,
    optimizer_multiplier: Annotated[Text, flag("N", "Usually 6 to 8. Default 7.")] = None,
    nodes: Annotated[Text, flag("N", "How many write at once. Default 1.")] = None,
    bandwidth: Annotated[Text, flag("RATE", "Of one node, such as 5GB/s.")] = None,
    store_bandwidth: Annotated[Text, flag("RATE", "What all nodes share.")] = None,
    contention: Annotated[Text, flag("N", "Usually 0.60 to 0.75. Default 0.7.")] = None,
    drain: Annotated[Text, flag("TIME", "Usually 2s to 15s. Default 10s.")] = None,
    barrier: Annotated[Text, flag("TIME", "Default 5s.")] = None,
    cleanup: Annotated[Text, flag("TIME", "Default 10s.")] = None,
    store: Annotated[Text, flag("PATH|URL", "Measure bandwidth and contention here.")] = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Work out the grace period to configure."""
    from reprise_advisor import calibration

    settings = load_settings(
        config, name=name, store=store, store_bandwidth=store_bandwidth, as_json=as_json
    )
    if name is None:  # REPRISE_NAME is for the verbs that need one.
        settings = settings.replace(name=None)
    flags = {
        "model_size": model_size,
        "parameters": parameters,
        "optimizer_multiplier": optimizer_multiplier,
        "nodes": nodes,
        "bandwidth": bandwidth,
        "contention": contention,
        "drain": drain,
        "barrier": barrier,
        "cleanup": cleanup,
    }
    result = calibration.calibrate(flags, settings, store)
    if settings.as_json:
        report.print_json(_as_json(result))
    else:
        _print(result)


def _as_json(result: "Calibration") -> dict[str, object]:
    from reprise_advisor.grace import settings_for

    terms = result.terms
    return {
        "grace_seconds": terms.grace,
        "model_bytes": round(terms.model_size),
        "optimizer_multiplier": terms.optimizer_multiplier,
        "checkpoint_bytes": round(terms.checkpoint_size),
        "nodes": terms.nodes,
        "bandwidth": round(terms.bandwidth),
        "contention": terms.contention,
        "write_seconds": round(terms.write, 3),
        "drain_seconds": terms.drain,
        "barrier_seconds": terms.barrier,
        "cleanup_seconds": terms.cleanup,
        "origins": dict(sorted(result.origins.items())),
        "settings": settings_for(terms.grace),
    }


def _print(result: "Calibration") -> None:
    from reprise_advisor.grace import exceeds_slurm, settings_for

    terms, origins, grace = result.terms, result.origins, result.terms.grace
    limited = terms.bandwidth < terms.node_bandwidth
    report.print_table(
        [
            ("Size", format_size(terms.model_size), origins["model_size"]),
            (
                "Optimizer",
                f"x (1 + {terms.optimizer_multiplier:g})",
                origins["optimizer_multiplier"],
            ),
            ("Nodes", f"/ {terms.nodes}", origins["nodes"]),
            (
                "Bandwidth",
                f"/ {format_size(terms.bandwidth)}/s",
                "its share of --store-bandwidth" if limited else origins["bandwidth"],
            ),
            ("Contention", f"/ {terms.contention:g}", origins["contention"]),
            ("Write", f"= {format_duration(terms.write)}", ""),
            ("Drain", f"+ {format_duration(terms.drain)}", origins["drain"]),
            ("Barrier", f"+ {format_duration(terms.barrier)}", origins["barrier"]),
            ("Cleanup", f"+ {format_duration(terms.cleanup)}", origins["cleanup"]),
            ("Grace", f"= {grace}s", ""),
        ]
    )
    slurm = settings_for(grace)["slurm"]
    print()
    report.print_table(
        [
            ("Kubernetes", f"terminationGracePeriodSeconds: {grace}"),
            ("slurm.conf", f"KillWait={slurm['KillWait']}"),
            ("", f"OverTimeLimit={slurm['OverTimeLimit']}"),
            ("Partition or QOS", f"GraceTime={slurm['GraceTime']}"),
            ("sbatch", f"--signal={slurm['signal']}"),
            ("reprise run", f"--grace {grace}s"),
        ]
    )
    if exceeds_slurm(grace):
        print("KillWait and --signal are at Slurm's maximum, which is too short.")
