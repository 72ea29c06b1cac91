#!python
"""The command on systems other than Linux, where only `screen` and `compare` work."""

from reprise_cli.main import main

main()
