"""A stand-in for NVIDIA's driver. README.md says how it works."""

from tests.gpu.standin.build import Standin, build
from tests.gpu.standin.node import GPU_BYTES, GpuNode, with_gpus

__all__ = ["GPU_BYTES", "GpuNode", "Standin", "build", "with_gpus"]
