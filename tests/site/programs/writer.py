"""Writes more than its quota allows, and does not look at the file again."""

import os

from steps import pause, started

started()
result = os.open("result", os.O_WRONLY | os.O_CREAT)
pause(0)
print(os.write(result, bytes(range(256)) * 8192))
pause(1)
print(os.fstat(result).st_size)
