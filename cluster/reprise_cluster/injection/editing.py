"""Changes to an object's fields that can be repeated, and that keep all the rest."""

from typing import Any

Json = dict[str, Any]


def within(parent: Json, *keys: str) -> Json:
    """The map at that path, which is made if it is absent or null."""
    for key in keys:
        if parent.get(key) is None:
            parent[key] = {}
        parent = parent[key]
    return parent


def entries(parent: Json, key: str) -> list[Any]:
    if parent.get(key) is None:
        parent[key] = []
    listed: list[Any] = parent[key]
    return listed


def put(parent: Json, key: str, entry: Json) -> None:
    """Into a list, in place of the entry with the same name."""
    listed = entries(parent, key)
    at = next((i for i, old in enumerate(listed) if old["name"] == entry["name"]), None)
    if at is None:
        listed.append(entry)
    else:
        listed[at] = entry


def literal(word: str) -> str:
    """The kubelet expands $(NAME) in a command."""
    return word.replace("$", "$$")
