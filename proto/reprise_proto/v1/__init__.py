"""Version 1 of the contract. The Python modules are generated at build time."""
