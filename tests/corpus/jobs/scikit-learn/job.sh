python -u forests.py "$@"
