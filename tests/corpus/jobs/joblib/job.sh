python bootstrap.py "$@"
