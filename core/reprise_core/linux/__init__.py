"""System calls, /proc and the native program."""
