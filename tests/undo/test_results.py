"""Ordinary jobs that crash between two checkpoints end as uninterrupted ones do, files and all."""

import subprocess

import pytest

from tests.undo.crashes import (
    PROGRAMS,
    assert_as_uninterrupted,
    crashed,
    give,
    lose_node,
    shell,
    undone,
)

pytestmark = pytest.mark.faults

COREUTILS = """
    seq 1 100 >p1; seq 101 200 >p2; seq 5 >zipped.txt; seq 3 >edited; seq 9 >short; echo 0 >log
    mkdir -p in used old/deep; for n in 1 2 3 4 5 6 7 8 9; do echo $n >in/$n; done
    echo x >old/deep/file; head -c 400000 /dev/zero >old/big; ln old/big twin; ln -s p1 link
    sum=0
    add() {
        for n; do sum=$((sum + $(cat in/$n))); ((n % 2)) && mv in/$n used || rm in/$n; done
    }
    add 1 2 3
    pause 0
    cat p? | sort -n >merged; rm p?
    add 4 5 6
    mkdir run4; (set -C; echo new >exclusive); gzip -n zipped.txt; sed -i s/1/11/ edited
    truncate -s 4 short; echo 1 | tee -a log >/dev/null; chmod 600 log; ln -sf merged link
    cp -r old copy; tar c old | tar x -C run4; chmod a-w run4/old/deep; rm -r old; mkfifo fifo
    echo changed | dd of=twin conv=notrunc status=none; env -i /bin/sh -c 'echo 2 >>log'
    pause 1
    add 7 8 9
    wc -l <merged; echo $sum
"""
PYTHON = """
    import csv, json, logging.handlers, shutil, sqlite3, tempfile, zipfile
    json.dump(0, open("state.json", "w"))
    open("ckpt_-1.pt", "w").close()
    rotating = logging.getLogger()
    rotating.addHandler(logging.handlers.RotatingFileHandler("r.log", maxBytes=50, backupCount=9))
    for step in range(9):
        count = json.load(open("state.json"))
        with open("state.json", "w") as state: json.dump(count + 1, state)
        with open("rows.csv", "a") as rows: csv.writer(rows).writerows([[step]] * 7)
        with zipfile.ZipFile("all.zip", "a") as archive:
            archive.writestr(zipfile.ZipInfo(str(step)), "x")
        base = sqlite3.connect("rows.db")
        with base: base.execute("create table if not exists t(n)")
        with base: base.execute(f"insert into t values({step})")
        base.close()
        open(f"ckpt_{step}.pt", "wb").write(bytes([step]) * 300_000)
        os.remove(f"ckpt_{step - 1}.pt")
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as draft: draft.write(b"%d" % step)
        os.replace(draft.name, "latest")
        os.system(f"echo {step} >>by-system")
        for line in range(4): rotating.warning(f"line {step} {line}")
        if step in (2, 5): pause(step // 3)
    print(json.load(open("state.json")), len(open("rows.csv").readlines()))
    print(sqlite3.connect("rows.db").execute("select count(*) from t").fetchone())
"""


def test_a_shell_and_coreutils(any_desk):
    desk, job = any_desk, shell(any_desk, COREUTILS)
    crashed(desk, job)
    said = assert_as_uninterrupted(desk, job)
    assert desk.read("out") == "200\n45\n"
    assert "reprise undone" in said
    assert undone(desk)["merged"].count(b"\n") == 200


def test_python_with_sqlite_and_zip_files(desk, elsewhere, crash):
    job = desk.script(PYTHON)
    crashed(desk, job, crash=crash)
    assert_as_uninterrupted(elsewhere, job)
    assert desk.read("out") == "9 63\n(9,)\n"


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/run/other"])
def test_on_another_file_system(desk, folder):
    desk.host.run(["sh", "-c", "mkdir -p -m 1777 /run/other"])
    place = f"{folder}/{desk.name}"
    desk.shell(f"mkdir {place}")
    job = shell(desk, f"cd {place}\n{COREUTILS}")
    crashed(desk, job)
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("200\n45\n", "x")
    assert desk.run(["cat", f"{place}/log"]).stdout == "0\n1\n2\n"
    kept = {file["kept"] for file in desk.json("undone", desk.name, "--remove")["files"]}
    assert any(path.startswith(f"{folder}/.reprise-undo-") for path in kept)
    assert not any(desk.host.path(path).exists() for path in kept)


BUILDS = {
    "steps.go": ["go", "build", "-o", "job-built"],
    "steps.f90": ["gfortran", "-o", "job-built"],
    "steps.f90, static": ["gfortran", "-static", "-o", "job-built"],
}


@pytest.mark.slow
@pytest.mark.parametrize("source", BUILDS)
def test_a_compiled_program(desk, elsewhere, source, tmp_path):
    env = {"PATH": "/usr/bin", "CGO_ENABLED": "0", "GOCACHE": str(tmp_path), "GOPATH": "/none"}
    build = [*BUILDS[source], PROGRAMS / source.partition(",")[0]]
    subprocess.run(build, cwd=desk.folder, env=env, check=True)
    job = ["./job-built"]
    running = desk.reach(desk.start(job), 0)
    running.evict()  # So that it is the restored job's filter that has to see the changes.
    running = elsewhere.start(job).wait_to_say("continuing")
    elsewhere.crash(elsewhere.reach(running, 1))
    assert_as_uninterrupted(desk, job)
    assert desk.read("out").split() == ["9"]


@pytest.mark.slow
def test_hdf5(desk, elsewhere):
    job = desk.script("""
        import h5py
        for step in range(9):
            with h5py.File("results.h5", "a") as results:
                if not step: results.create_dataset("rows", (0,), "i", maxshape=(None,))
                results["rows"].resize(len(results["rows"]) + 1, 0); results["rows"][-1] = step
            if step in (2, 5): pause(step // 3)
        print(h5py.File("results.h5")["rows"][:].tolist())
    """)
    crashed(desk, job)
    elsewhere.finish(job)
    assert (desk.read("out"), desk.read("starts")) == (f"{list(range(9))}\n", "x")


@pytest.mark.slow
def test_a_burst_of_new_files_and_lines_when_the_node_is_lost(desk):
    """The last of them are in no record."""
    job = desk.script("""
        os.mkdir("made"); open("made/older", "w").close()
        pause(0)
        for n in range(3000):
            open(f"made/{n}", "x").write("x"); open("log", "a").write(f"{n}\\n")
            if n == 2000:
                if not os.path.exists("paused-1"): os.mknod("paused-1")
            if n > 2000 and not os.path.exists("go"): time.sleep(0.01)
    """)
    crashed(desk, job, crash=lose_node)
    assert_as_uninterrupted(desk, job)


LARGE = """
    import mmap
    with open("large", "wb") as file: file.write(os.urandom(1 << 20) * 80); file.truncate(4 << 30)
    def opened():
        file = open("large", "r+b", buffering=0)
        return file, mmap.mmap(file.fileno(), 0) if {maps} else None
    def add(file, view):
        at = 40 << 20
        if view: view[at] = (view[at] + 1) % 256
        else: os.pwrite(file.fileno(), bytes([(os.pread(file.fileno(), 1, at)[0] + 1) % 256]), at)
    held = opened() if {holds} else None
    first = open("large", "rb").read(41 << 20)[40 << 20]
    for step in range(3):
        add(*(held or opened()))
        if not {maps}: open("large", "ab").write(b"x")
        pause(step)
    print((open("large", "rb").read(41 << 20)[40 << 20] - first) % 256, end=" ")
    print(os.path.getsize("large") - (4 << 30))
"""


@pytest.mark.slow
@pytest.mark.parametrize("holds", [True, False], ids=["held", "reopened"])
@pytest.mark.parametrize("maps", [True, False], ids=["mapped", "written"])
def test_a_large_file_that_is_changed_in_place(desk, holds, maps):
    job = desk.script(LARGE.format(holds=holds, maps=maps))
    crashed(desk, job)
    logged = sum(path.stat().st_blocks for path in desk.stored("files/*")) * 512
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == (f"3 {0 if maps else 3}\n", "x")
    assert (desk.folder / "large").stat().st_blocks * 512 < 90e6
    if holds or not maps:  # No call tells what is written through a new mapping.
        assert logged + sum(f["bytes"] for f in desk.json("undone", desk.name)["files"]) < 4e6


@pytest.mark.slow
def test_a_large_file_that_is_removed_is_not_copied(desk):
    job = desk.script("""
        open("large", "wb").write(os.urandom(20 << 20))
        inode, file = os.stat("large").st_ino, open("large", "r+b", buffering=0)
        pause(0)
        print(os.stat("large").st_ino == inode, file.read(3) != b"new")
        os.remove("large"); os.pwrite(file.fileno(), b"new", 0)
        pause(1)
        pause(2)
    """)
    crashed(desk, job)
    desk.reach(desk.start(job).wait_to_say("continuing").wait_for("True"), 2).evict()
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("True True\n", "x")


@pytest.mark.slow
def test_such_a_file_goes_back_past_a_later_checkpoint_too(desk):
    job = desk.script("""
        file = open("large", "w+b", buffering=0); file.write(bytes(300_000))
        pause(0)
        print(open("large", "rb").read(3)); os.remove("large")
        pause(1)
        os.pwrite(file.fileno(), b"new", 0)
        pause(2)
    """)
    running = desk.start(job)
    for pause in (0, 1):
        desk.reach(running, pause)
        desk.checkpoint()
    desk.crash(desk.reach(running, 2))
    desk.stored("checkpoints/*")[-1].write_bytes(b"")
    assert_as_uninterrupted(desk, job, falls_back=True)


@pytest.mark.slow
def test_holes_in_scratch_stay_holes(desk, elsewhere):
    job = desk.script(f"""
        with open("/tmp/{desk.name}", "wb") as file:
            file.seek(1 << 31); file.write(b"x"); file.truncate(4 << 30)
        pause(0)
        found = os.stat("/tmp/{desk.name}")
        print(found.st_size, found.st_blocks, os.pread(os.open("/tmp/{desk.name}", 0), 2, 1 << 31))
    """)
    desk.reach(desk.start(job), 0).evict()
    assert desk.show()["checkpoints"][0]["logical_bytes"] < 50e6
    elsewhere.finish(job)
    assert desk.read("out") == f"{4 << 30} 8 b'x\\x00'\n"


def test_only_the_jobs_own_scratch_travels(desk, elsewhere):
    name = f"/tmp/{desk.name}"
    job = desk.script(
        f"open('{name}-own', 'w').write('own'); pause(0); print(open('{name}-own').read())"
    )
    running = desk.reach(desk.start(job), 0)
    desk.shell(f"echo old >{name}-ticket; head -c 60M /dev/urandom >/dev/shm/{desk.name}")
    running.evict()
    desk.shell(f"rm /dev/shm/{desk.name}")
    assert desk.show()["checkpoints"][0]["logical_bytes"] < 50e6
    elsewhere.finish(job)
    assert desk.read("out") == "own\n"
    assert [path.name for path in elsewhere.host.path("/tmp").glob(f"{desk.name}*")] == [
        f"{desk.name}-own"
    ]


@pytest.mark.slow
def test_scratch_that_a_crash_left_on_another_node_goes_back_when_the_job_returns(desk, elsewhere):
    job = shell(
        desk,
        f"""
        mkdir /tmp/{desk.name}; cd /tmp/{desk.name}; echo 0 >state; mkdir old; touch old/file
        pause 0
        rm -r old; echo 1 >state
        pause 1
        pause 2
        mkdir late; echo 2 >state; echo once >>log; ls; cat log
        pause 3
    """,
    )
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.crash(desk.reach(running, 3))
    for name in ("go-1", "go-2"):
        (desk.folder / name).unlink()
    elsewhere.reach(elsewhere.start(job).wait_to_say("continuing"), 1).evict()
    desk.finish(job)
    assert desk.read("out") == "late\nlog\nstate\nonce\n"


@pytest.mark.slow
def test_scratch_that_an_earlier_visit_left_is_brought_up_to_date(desk, elsewhere):
    job = desk.script(f"""
        for step in range(3):
            open("/tmp/{desk.name}", "w").write(str(step)); pause(step)
            print(open("/tmp/{desk.name}").read())
    """)
    desk.reach(desk.start(job), 0).evict()
    elsewhere.reach(elsewhere.start(job), 1).evict()
    desk.finish(job)
    assert desk.read("out") == "0\n1\n2\n"


def test_a_file_system_that_tells_no_birth_and_hands_inodes_out_again(desk):
    """As NFS does. ext4 with its smallest inodes is another."""
    disk = f"/run/{desk.name}"
    make = f"truncate -s 8M {disk}.img; mkfs.ext4 -qI128 {disk}.img; mkdir {disk}"
    desk.host.run(["sh", "-ec", f"{make}; mount -o loop {disk}.img {disk}; chmod 1777 {disk}"])
    job = shell(
        desk,
        f"""
        cd {disk}; : >empty; mkdir folder; pause 0
        rm empty; echo 1 >>first
        chmod 700 folder; rmdir folder; echo 2 >>second
        echo 3 >theirs; pause 1; echo 4 >>third; pause 2; cat first second third
        """,
    )
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reach(running, 1)
    desk.run(["rm", f"{disk}/theirs"])
    desk.crash(desk.reach(running, 2))
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("1\n2\n4\n", "x")
    desk.host.run(["umount", "--lazy", disk])


def test_a_burst_of_new_files_in_folders_that_move_and_are_made_again(desk):
    job = desk.script("""
        os.mkdir("old"); os.mkdir("older")
        pause(0)
        held = os.open("old", os.O_RDONLY)
        def fill(prefix, **where):
            for n in range(150):
                os.close(os.open(f"{prefix}{n}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, **where))
        fill("a", dir_fd=held)
        os.rename("old", "moved"); os.rename("older", "old")
        fill("b", dir_fd=held); fill("old/c")
        for n in range(30):
            os.mkdir("brief"); open("brief/d", "x").close(); os.unlink("brief/d"); os.rmdir("brief")
            os.mkdir(f"stays-{n}"); open(f"stays-{n}/e", "x").close()
        pause(1)
    """)
    crashed(desk, job)
    assert_as_uninterrupted(desk, job)


def test_a_static_program_whose_write_takes_long(desk):
    """The recorder does not see it end, and must not take its second half for another's."""
    give(desk, "slow_write.c")
    job = shell(desk, "echo old >data; pause 0; ./slow_write; pause 1; cksum data")
    crashed(desk, job)
    assert_as_uninterrupted(desk, job, prepare=lambda plain: give(plain, "slow_write.c"))


def test_a_file_that_is_mapped_at_the_checkpoint_and_then_appended_to(desk):
    job = desk.script("""
        import mmap
        file = open("data", "a+b", buffering=0); file.write(b"0" * 15)
        mapped = mmap.mmap(file.fileno(), 0)
        pause(0)
        file.write(b"more"); mapped[14] += 1
        pause(1)
    """)
    crashed(desk, job)
    assert_as_uninterrupted(desk, job)


def test_a_removed_open_file_whose_folder_has_become_a_loop_of_links(desk):
    job = desk.script("""
        os.mkdir("a"); file = open("a/large", "w+b", buffering=0); file.write(bytes(300_000))
        pause(0)
        os.unlink("a/large"); os.rmdir("a"); os.symlink("a", "a")
        pause(1)
        print(len(os.pread(file.fileno(), 1 << 20, 0)))
    """)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reach(running, 1).evict()
    assert_as_uninterrupted(desk, job)
