"""Users' text stays text wherever it is shown, and --anonymize leaves none of it."""

import csv
import dataclasses
import html.parser
import json
import tomllib

from tests.screen.centre import APRIL, HABITS, Centre, Run, export

HOSTILE = [
    "<script>alert(document.title)</script>",
    '"><img src=x onerror=alert()>',
    "=HYPERLINK(A,B)",
    "@SUM(A)",
    "\x1b[Jclear\u202eevil\x7f",
    "[bold]{{ x }}[/bold]\\",
    'x"\n[thresholds]\U000e0001',
]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def hostile_runs():
    return [
        Run(str(10 + n), "TIMEOUT", name=name, user=HOSTILE[0], partition=HOSTILE[4])
        for n, name in enumerate(HOSTILE)
    ]


def test_names_stay_text(laptop):
    page, sheet, plan, verdict = (
        laptop.folder / name for name in ("a.html", "a.csv", "a.toml", "b.html")
    )
    path = laptop.file(export(hostile_runs()) + "99|\x1b[2J<b>\n")
    results = [
        laptop.run("screen", path, "--html", page, "--csv", sheet, "--plan", plan),
        laptop.run("compare", path, path, "--plan", plan, "--html", verdict),
    ]
    for result in results:
        assert result.output.replace("\n", "").isprintable()
        assert HOSTILE[5] in result.stdout
    for written in (page, verdict):
        parsed = Page(written.read_text())
        assert not parsed.tags & {"script", "img", "link", "iframe"}
        assert not parsed.attributes & {"src", "href", "onerror"}
        assert all(name in parsed.text for name in HOSTILE[:4])
        assert parsed.text.replace("\n", "").isprintable()
    rows = list(csv.DictReader(sheet.open(encoding="utf-8-sig")))
    escaped = {name if name.isprintable() else repr(name)[1:-1] for name in HOSTILE}
    assert {row["example"].removeprefix("'") for row in rows} == escaped
    assert all(cell.isprintable() for row in rows for cell in row.values())
    assert not any(cell.startswith(("=", "@", "+", "-")) for row in rows for cell in row.values())
    assert {each["application"] for each in tomllib.loads(plan.read_text())["candidates"]} == set(
        HOSTILE
    )


def test_anonymize_hides_everybody_everywhere(laptop):
    def named_after_owners(runs):
        return export(
            dataclasses.replace(run, partition="gpu-language", qos="ml04long")
            if run.user == "ml04"
            else run
            for run in runs
        )

    before = laptop.file(
        named_after_owners(Centre(days=30).snapshot()) + "9|bio11|genomics\n", "ml04.txt"
    )
    after = laptop.file(named_after_owners(Centre(2, APRIL, 30, reprise=True).snapshot()))
    files = [laptop.folder / name for name in ("a.html", "a.csv", "a.toml", "b.html", "named.toml")]
    flags = ("--anonymize", "--html", files[0], "--csv", files[1], "--plan", files[2])
    comparing = ("compare", before, after, "--plan", files[2], "--html", files[3])
    results = [
        laptop.run(*words, *more)
        for words in (("screen", before, *flags), comparing)
        for more in ((), ["--json"])
    ]
    shown = "".join(
        [*(result.output for result in results), *(file.read_text() for file in files[:4])]
    ).lower()
    secrets = {
        name for habit in HABITS for name in (habit.user, habit.account, habit.name.split("{")[0])
    }
    assert {name for name in secrets | {"gromacs", "tile_", "geo01"} if name in shown} == set()

    hidden = json.loads(results[3].stdout)
    laptop.run("screen", before, "--plan", files[4])
    assert hidden["criteria"] == laptop.compare(before, after, "--plan", files[4])["criteria"]
    assert [(each["application"], each["user"]) for each in hidden["candidates"]] == [
        (each["application"], each["user"])
        for each in tomllib.loads(files[2].read_text())["candidates"]
    ]
    assert "BEFORE does not hold" in laptop.refusal("compare", after, after, "--plan", files[2])
