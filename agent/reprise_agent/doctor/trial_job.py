"""The job of a node's trial: trial_job.py NAME pool|alone FOLDER...

It holds what real jobs hold and nodes fail on: a spawn pool with its semaphores, a TCP listener,
and an open, deleted file in each of those folders that it can write. It prints a number that it
has drawn, waits for its input, and prints that number again from each place where it kept it.
"""

import contextlib
import multiprocessing
import os
import socket
import sys
import tempfile


def main(name: str, with_pool: bool, folders: list[str]) -> None:
    token = os.urandom(8).hex().encode()
    # So that the trial can remove the semaphores of a job that it has had to kill.
    multiprocessing.current_process()._config["semprefix"] = f"/{name}"  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        files = []
        for folder in folders:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                files.append(stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0)))
                files[-1].write(token)
        spawning = multiprocessing.get_context("spawn")
        pool = stack.enter_context(spawning.Pool(1)) if with_pool else None

        def recalled() -> str:
            copies = {token, *(os.pread(file.fileno(), 2 * len(token), 0) for file in files)}
            copies |= {pool.apply(bytes, [token])} if pool else set()
            return b" ".join(copies).decode()

        print("began", recalled(), flush=True)
        sys.stdin.readline()
        print("continued", recalled(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "pool", sys.argv[3:])
