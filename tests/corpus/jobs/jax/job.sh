python -u descend.py "$@"
