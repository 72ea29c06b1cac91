"""Finding OpenPMIx's library, and the part of its interface that a server needs.

The layouts and numbers are those of the PMIx standard's ABI.
"""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass

NAME = "libpmix.so.2"
SUCCESS, NOT_FOUND, NOT_SUPPORTED, DONE_AT_ONCE = 0, -46, -47, -157
BOOL, STRING, UINT16, UINT32, RANK = 1, 3, 13, 14, 40

_INFO, _ARRAY = 24, 39
_MISSING = re.compile(r"([^/:]+): cannot open shared object file")
_LDD_SECONDS = 30


class Proc(ctypes.Structure):
    _fields_ = (("nspace", c_char * 256), ("rank", c_uint32))


class _Array(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("size", c_size_t), ("array", c_void_p))


class _Data(ctypes.Union):
    _fields_ = (
        ("flag", ctypes.c_bool),
        ("string", c_char_p),
        ("uint16", ctypes.c_uint16),
        ("uint32", c_uint32),
        ("array", POINTER(_Array)),
        ("largest", c_void_p * 3),
    )


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _Data))


class Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", _Value))


Done = CFUNCTYPE(None, c_int, c_void_p)
Release = CFUNCTYPE(None, c_void_p)
Deliver = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, Release, c_void_p)
Found = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)
OnClient = CFUNCTYPE(c_int, POINTER(Proc))
OnAbort = CFUNCTYPE(c_int, POINTER(Proc), c_void_p, c_int)
OnFence = CFUNCTYPE(
    c_int, POINTER(Proc), c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, Deliver, c_void_p
)
OnFetch = CFUNCTYPE(c_int, POINTER(Proc), c_void_p, c_size_t, Deliver, c_void_p)
OnLog = CFUNCTYPE(None, c_void_p, POINTER(Info), c_size_t, c_void_p, c_size_t, Done, c_void_p)
OnRequest = CFUNCTYPE(c_int)
"""A callback's type lists its arguments only as far as they are used."""


class Module(ctypes.Structure):
    """What the library asks of its host. It answers "not supported" for each that is null."""

    _fields_ = (
        ("client_connected", OnClient),
        ("client_finalized", OnClient),
        ("abort", OnAbort),
        ("fence", OnFence),
        ("fetch", OnFetch),
        ("from_publish_to_tool_connected", c_void_p * 12),
        ("log", OnLog),
        ("allocate", c_void_p),
        ("job_control", OnRequest),
        ("later_ones", c_void_p * 44),
    )


Entry = tuple[str, int, int | str] | tuple[str, "Sequence[Entry]"]
"""A key with a type and a value, or with a list of entries."""


@dataclass
class Infos:
    """An array of `Info`, whose memory lasts as long as this does."""

    array: "ctypes.Array[Info]"
    _nested: list["Infos"]

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Infos":
        made = cls((Info * len(entries))(), [])
        for info, entry in zip(made.array, entries, strict=True):
            info.key, value = entry[0].encode(), info.value
            if len(entry) == 2:
                made._nested.append(inner := cls.of(entry[1]))
                listed = _Array(_INFO, len(inner.array), ctypes.addressof(inner.array))
                value.type, value.data.array = _ARRAY, ctypes.pointer(listed)
            else:
                _, value.type, given = entry
                field = {BOOL: "flag", STRING: "string", UINT16: "uint16"}.get(value.type, "uint32")
                setattr(value.data, field, os.fsencode(given) if isinstance(given, str) else given)
        return made

    @property
    def arguments(self) -> tuple["ctypes.Array[Info]", c_size_t]:
        return self.array, c_size_t(len(self.array))


def load(program: str, variables: Mapping[str, str]) -> ctypes.CDLL | None:
    """The job's own if it has one, since that is what its MPI was built with."""
    folders = [folder for folder in variables.get("LD_LIBRARY_PATH", "").split(":") if folder]
    for path in _candidates(program, variables, folders):
        with contextlib.suppress(OSError):
            return _with_needs(path, folders)
    return None


def _candidates(
    program: str, variables: Mapping[str, str], folders: Sequence[str]
) -> Iterator[str]:
    yield from (os.path.join(folder, NAME) for folder in folders)
    for each in filter(None, (program, shutil.which("mpirun", path=variables.get("PATH")))):
        prefix = os.path.dirname(os.path.dirname(os.path.realpath(each)))
        yield from (os.path.join(prefix, folder, NAME) for folder in ("lib", "lib64"))
    yield NAME
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        linked = subprocess.run(
            ["ldd", program],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LDD_SECONDS,
        )
        yield from re.findall(rf"{NAME} => (/\S+)", os.fsdecode(linked.stdout))


def _with_needs(path: str, folders: Sequence[str]) -> ctypes.CDLL:
    """This process was started without the job's LD_LIBRARY_PATH, and cannot take it on."""
    tried = set()
    while True:
        try:
            return ctypes.CDLL(path, os.RTLD_GLOBAL)  # Its plugins use its symbols.
        except OSError as error:
            missing = _MISSING.match(str(error))
            places = (os.path.join(folder, missing[1]) for folder in folders if missing)
            need = next(filter(os.path.exists, places), path)
            if need == path or need in tried:
                raise
            tried.add(need)
            _with_needs(need, folders)
