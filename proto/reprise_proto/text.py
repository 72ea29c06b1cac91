"""Users' text, where people read it."""


def shown(text: str) -> str:
    """A control character could steer a terminal, or reverse the text around it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
