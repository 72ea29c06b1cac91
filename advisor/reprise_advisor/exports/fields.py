"""The columns of `sacct`: those that are read, and those that can hold a delimiter."""

import enum
import re
from typing import NamedTuple


class Shape(enum.Enum):
    """What a cell can hold, which is how a row with too many delimiters is taken apart."""

    ID = enum.auto()
    STATE = enum.auto()
    NUMERIC = enum.auto()
    WORD = enum.auto()
    PAIRS = enum.auto()
    HOSTS = enum.auto()
    FLAGS = enum.auto()
    TEXT = enum.auto()


class Field(NamedTuple):
    name: str
    shape: Shape = Shape.WORD
    read: bool = False
    width: int = 10
    """sacct's default."""


def _fields(shape: Shape, read: bool, names: str) -> list[Field]:
    entries = (name.partition("%") for name in names.split())
    return [Field(name, shape, read, int(width or 10)) for name, _, width in entries]


_FIELDS = [
    *_fields(Shape.ID, True, "JobID%12 JobIDRaw%12"),
    *_fields(Shape.STATE, True, "State"),
    *_fields(Shape.NUMERIC, True, "Submit%19 Eligible%19 Start%19 End%19 Elapsed ElapsedRaw"),
    *_fields(Shape.NUMERIC, True, "Timelimit TimelimitRaw NNodes%8 AllocNodes"),
    *_fields(Shape.WORD, True, "User%9 UID%6 Account Partition QOS Cluster AllocGRES%12"),
    *_fields(Shape.PAIRS, True, "AllocTRES ReqTRES"),
    *_fields(Shape.HOSTS, True, "NodeList%15"),
    *_fields(Shape.FLAGS, True, "Flags%19"),
    *_fields(Shape.TEXT, True, "JobName"),
    *_fields(Shape.TEXT, False, "SubmitLine%20 WorkDir%20 Constraints%19 Comment%14 Extra%14"),
    *_fields(Shape.TEXT, False, "AdminComment%15 SystemComment%15 Container%19 WCKey"),
    *_fields(Shape.TEXT, False, "StdIn%20 StdOut%20 StdErr%20"),
    *_fields(Shape.NUMERIC, False, "AllocCPUS NCPUS ReqCPUS%8 ReqNodes%8 NTasks%8 ExitCode%8"),
    *_fields(Shape.NUMERIC, False, "DerivedExitCode%15 Restarts%8 GID%6"),
    *_fields(Shape.WORD, False, "Group%9 Reason%22 Reservation%20 MaxRSS ReqMem TotalCPU"),
]
_BY_NAME = {field.name.lower(): field for field in _FIELDS}
_ABBREVIATIONS = {"time": "timelimit", "name": "jobname", "job": "jobid", "nodes": "nnodes"}
UNNAMED = Field("")

EXPORTED = (
    "Cluster,JobID,User,Account,Partition,QOS,State,Submit,Eligible,Start,End,ElapsedRaw,"
    "Timelimit,NNodes,AllocTRES,Flags,JobName"
)
COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 "
    f"--starttime=now-90days --endtime=now --format={EXPORTED}"
)


def known(heading: str) -> Field | None:
    """In any case, and with the spaces that somebody put into `Job ID`."""
    return _BY_NAME.get(_key(heading))


def field_of(heading: str, *, abbreviated: bool = False) -> Field:
    """`abbreviated` is for --format and fixed widths, which take or show the start of a name."""
    key = _key(heading)
    if key.startswith("tresusage"):
        return Field(heading, Shape.PAIRS)
    field = _BY_NAME.get(_ABBREVIATIONS.get(key, key))
    if field is None and abbreviated and len(key) > 2:
        field = next((f for name, f in sorted(_BY_NAME.items()) if name.startswith(key)), None)
    field = field or (Field(heading) if key else UNNAMED)
    width = re.search(r"%-?([0-9]{1,4})\s*$", heading)
    return field._replace(width=int(width[1])) if width else field


def each_once(fields: list[Field]) -> list[Field]:
    """Of a column that appears twice, the first is read."""
    names = [field.name for field in fields]
    return [
        field._replace(read=False) if field.name in names[:index] else field
        for index, field in enumerate(fields)
    ]


def _key(heading: str) -> str:
    return re.sub(r"%.*|[\s\"'\ufeff]|(?<=[a-z])[-_](?=[a-z])", "", heading.lower())
