"""The bulk of memory goes past CRIU, and comes back as it was."""

import pytest

from tests.jobs.test_kernel_state import LIBC, moved_twice

MEMORY = f"""
    {LIBC}
    import hashlib, mmap, random, threading
    chance = random.Random(0)
    def filled(area, holes=False):
        for at in range(0, len(area), 1 << 18):
            if not holes or chance.random() < 0.7:
                area[at:at + (1 << 18)] = chance.randbytes(1 << 18) if chance.random() < 0.9 else bytes(1 << 18)
        return area
    private = lambda: mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE)
    address = lambda area: ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(area)))
    digest = lambda area: hashlib.sha256(area).hexdigest()
    def kilobytes(area, field):
        start, text = address(area).value, open("/proc/self/smaps").read()
        for found in __import__("re").finditer(r"(?m)^(\\w+)-(\\w+) ", text):
            if int(found[1], 16) <= start < int(found[2], 16):
                return int(text[found.end():].partition(field)[2].split()[0])
"""  # noqa: E501


@pytest.mark.parametrize("kind", ["site", "no_site"])
def test_each_kind_of_memory_comes_back_and_a_forks_pages_stay_shared(request, new_desk, kind):
    hosts = request.getfixturevalue(kind).hosts
    desk = new_desk(hosts["a"])
    job = desk.script(
        MEMORY
        + """
    inherited = filled(private())
    libc.madvise(address(inherited), len(inherited), 15)  # So that it merges with no other.
    go_on, told = os.pipe()
    if not os.fork():
        inherited[5] ^= 1
        os.read(go_on, 1), print(digest(inherited), flush=True), os._exit(0)
    os.ftruncate(memfd := os.memfd_create("part"), 24 << 20)
    os.pwrite(memfd, chance.randbytes(8 << 20), 0)
    libc.shmat.restype = ctypes.c_void_p
    segment = libc.shmget(0, 16 << 20, 0o1600)
    attached = memoryview((ctypes.c_char * (16 << 20)).from_address(libc.shmat(segment, None, 0)))
    libc.shmctl(segment, 0, None)
    areas = [filled(private()), filled(private(), holes=True), filled(mmap.mmap(-1, 16 << 20))]
    areas += [filled(mmap.mmap(memfd, 16 << 20, offset=8 << 20)), filled(attached.cast("B"))]
    areas.append(sealed := filled(private()))
    libc.mprotect(address(sealed), len(sealed), mmap.PROT_READ)
    for _ in range(4): threading.Thread(target=time.sleep, args=[999], daemon=True).start()
    pause(0), pause(1)
    print(*map(digest, [inherited, *areas, os.pread(memfd, 24 << 20, 0)]))
    print(kilobytes(inherited, "Shared_Dirty:") > 12_000, flush=True)
    os.write(told, b"x"), os.wait()
    """
    )
    assert moved_twice(desk, desk.at(hosts["b"]), job)[1] == "True"
    desk.assert_continued(job)
