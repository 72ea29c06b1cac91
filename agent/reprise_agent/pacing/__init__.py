"""How fast a store may be used."""
