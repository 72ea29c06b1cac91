"""What the site's programs share: evidence of each start, and pauses that a test ends."""

import os
import sys
import time

HOME = os.getcwd()


def started():
    with open("starts", "a") as starts:
        starts.write("x")


def pause(number):
    """Until there is a file `go` or `go-NUMBER`. Listing a folder makes NFS look anew."""
    sys.stdout.flush()
    with open(f"{HOME}/paused-{number}", "w") as mark:
        print(os.uname().nodename, file=mark)
    while not {"go", f"go-{number}"} & set(os.listdir(HOME)):
        time.sleep(1)
