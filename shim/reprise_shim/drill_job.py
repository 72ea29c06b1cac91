"""The job that `reprise drill` evicts: every line that it prints depends on all of its memory."""

import hashlib
import random
import time

_MEMORY_BYTES = 64 << 20
_STEPS = 16


def main() -> None:
    generator = random.Random(0)
    memory = bytearray(generator.randbytes(_MEMORY_BYTES))
    for step in range(_STEPS):
        digest = hashlib.sha256(memory).digest()
        place = generator.randrange(_MEMORY_BYTES - len(digest))
        memory[place : place + len(digest)] = digest
        print(step, digest.hex(), flush=True)
        time.sleep(0.1)


if __name__ == "__main__":
    main()
