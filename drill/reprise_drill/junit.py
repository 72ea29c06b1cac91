"""A drill's cases as JUnit XML."""

import datetime
import os
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from reprise_drill.verdicts import Case

_MARKS = {"failed": "failure", "inconclusive": "error", "misfit": "skipped"}
_COUNTS = {"failed": "failures", "inconclusive": "errors", "misfit": "skipped"}
_NOT_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def document(suite: str, cases: Sequence[Case], began: float) -> bytes:
    name = f"reprise.drill.{suite}"
    totals = {
        key: str(sum(c.verdict == verdict for c in cases)) for verdict, key in _COUNTS.items()
    }
    start = datetime.datetime.fromtimestamp(began, datetime.UTC)
    seconds = (datetime.datetime.now(datetime.UTC) - start).total_seconds()
    totals |= {"name": name, "tests": str(len(cases)), "time": f"{seconds:.3f}"}
    root = ElementTree.Element("testsuites", totals)
    where = {"hostname": _text(os.uname().nodename), "timestamp": f"{start:%Y-%m-%dT%H:%M:%S}"}
    parent = ElementTree.SubElement(root, "testsuite", totals | where)
    for case in cases:
        facts = {"classname": name, "name": _text(case.name), "time": f"{case.seconds:.3f}"}
        element = ElementTree.SubElement(parent, "testcase", facts)
        if mark := _MARKS.get(case.verdict):
            said = {"type": case.verdict, "message": _text(case.why.partition("\n")[0])}
            ElementTree.SubElement(element, mark, said).text = _text(case.why)
        told = "\n".join(filter(None, (case.why, case.output)))
        ElementTree.SubElement(element, "system-out").text = _text(told)
    ElementTree.indent(root)
    written: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return written + b"\n"


def _text(text: str) -> str:
    """XML has no way to write some characters, and ElementTree writes them all the same."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)
