"""The labels, annotations, conditions and paths that admission, agent and controller share."""

ENABLED = "reprise.dev/enabled"
"""The label that opts a pod in, with the value "true"."""

# Annotations that people write.
CONTAINER = "reprise.dev/container"
NAME = "reprise.dev/name"
CONTINUE = "reprise.dev/continue"
PART = "reprise.dev/part"
"""As for --part, and usually with variables. All pods of an owner are then one job."""
CHECKPOINT_REQUEST = "reprise.dev/checkpoint-request"

# Annotations that the agent writes.
JOB = "reprise.dev/job"
CHECKPOINT = "reprise.dev/checkpoint"
CHECKPOINT_ANSWER = "reprise.dev/checkpoint-answer"
RUNNING_SINCE = "reprise.dev/running-since"
LOSS = "reprise.dev/loss"
STEERING = "reprise.dev/steering"

# Conditions of a pod.
CHECKPOINTED = "reprise.dev/Checkpointed"
INTERRUPTED = "reprise.dev/Interrupted"
"""Its end is not the job's failure. An exit code could not say so: the job may use any."""

LIKENESS = (
    "kubernetes.io/arch",
    "node.kubernetes.io/instance-type",
    "nvidia.com/gpu.product",
    "nvidia.com/cuda.driver-version.full",
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-gpu-driver-version",
)
"""Labels that nodes have anyway, even those that an autoscaler has yet to make."""

PAYLOAD_VOLUME = "reprise"
PAYLOAD_FOLDER = "/.reprise"
PRIVATE_FOLDER = f"{PAYLOAD_FOLDER}/private"
RUN_VOLUME = "reprise-run"
RUN_FOLDER = "/.reprise-run"
POD_IP_VARIABLE = "REPRISE_POD_IP"

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
