python -u blocks.py "$@"
