"""Starting a job so that it can move between generations of x86 processors.

Libraries choose their instructions once, at start-up. Told to keep to x86-64-v3 (AVX2), they choose
what every server since Haswell and Zen has, and the checkpoint need ask for no more than that.
"""

import os
from collections.abc import Mapping

from reprise_proto.v1.node_pb2 import Fingerprint

_V3 = """
    abm aes avx avx2 bmi1 bmi2 clflush cmov cx16 cx8 f16c fma fpu fxsr lahf_lm mmx movbe pclmulqdq
    pni popcnt sse sse2 sse4_1 sse4_2 ssse3 tsc xsave
"""
_VARIABLES = {
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512CD,-AVX512BW,-AVX512DQ,-AVX512VL,-RTM",
    # Lazy binding saves the registers in as much room as the first CPU needed.
    "LD_BIND_NOW": "1",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL "
    "AVX512_ICL AVX512_SPR",
    # Of CPUID leaf 7, only BMI1, AVX2 and BMI2.
    "OPENSSL_ia32cap": "~0x0:0x128",
}


def variables(given: Mapping[str, str]) -> dict[str, str]:
    """What to add to a job's environment. The user's own choices stand."""
    if os.uname().machine != "x86_64":
        return {}
    added = {name: value for name, value in _VARIABLES.items() if name not in given}
    if tunables := given.get("GLIBC_TUNABLES"):
        added["GLIBC_TUNABLES"] = f"{_VARIABLES['GLIBC_TUNABLES']}:{tunables}"
    return added


def narrow(fingerprint: Fingerprint) -> None:
    if fingerprint.architecture == "x86_64":
        kept = [feature for feature in fingerprint.cpu_features if feature in _V3.split()]
        fingerprint.cpu_features[:] = kept
        fingerprint.xsave_bytes = 0
