python -u fit.py "$@"
