"""What a user program can learn about this processor, and may therefore have come to rely on."""

import ctypes
import mmap
import os
from collections.abc import Mapping

# Most x86 flags describe the kernel, a hypervisor, a mitigation or a speed-up, and differ between
# nodes that run the same programs. So only instruction sets count. TSX (rtm, hle) is left out:
# switching it off is a mitigation, after which transactions abort and programs carry on.
_X86_FAMILIES = ("sse", "avx", "amx")
_X86_SETS = """
    3dnow 3dnowext abm adx aes bmi1 bmi2 clflush clflushopt clwb clzero cmov cx16 cx8 enqcmd f16c
    fma fma4 fpu fsgsbase fxsr gfni lahf_lm misalignsse mmx mmxext movbe movdir64b movdiri
    pclmulqdq pni popcnt rdpid rdpru rdrand rdseed rdtscp serialize sha_ni ssse3 tbm tsc vaes
    vpclmulqdq waitpkg xgetbv1 xop xsave xsavec xsaveopt
"""
# Other architectures list only what programs may use, with these exceptions.
_NOT_INSTRUCTIONS = {"evtstrm", "ssbs"}

# mov r8, rbx; mov eax, 13; xor ecx, ecx; cpuid; mov eax, ebx; mov rbx, r8; ret
_ASK_XSAVE_SIZE = bytes.fromhex("4989d8 b80d000000 31c9 0fa2 89d8 4c89c3 c3")


def first_processor() -> dict[str, str]:
    """The first block of /proc/cpuinfo. Reading all of it is slow on a large node."""
    fields = {}
    with open("/proc/cpuinfo", errors="replace") as file:
        for line in file:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def usable_features(processor: Mapping[str, str]) -> list[str]:
    if "flags" not in processor:
        return sorted(set(processor.get("Features", "").split()) - _NOT_INSTRUCTIONS)
    sets = _X86_SETS.split()
    flags = processor["flags"].split()
    return sorted(flag for flag in flags if flag in sets or flag.startswith(_X86_FAMILIES))


def xsave_size() -> int:
    """Needs the feature xsave. 0 where it cannot be known.

    Only the CPUID instruction tells: the kernel's AT_MINSIGSTKSZ includes padding that depends on
    its version.
    """
    if os.uname().machine != "x86_64":
        return 0
    rights = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    try:
        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=rights)
    except PermissionError:  # A security policy forbids generated code.
        return 0
    with page:
        page.write(_ASK_XSAVE_SIZE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return int(ctypes.CFUNCTYPE(ctypes.c_uint32)(address)())
