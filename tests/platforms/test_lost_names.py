"""Files that a job holds without the name by which it opened them."""

import pytest

from tests.jobs.test_tree import twice_evicted

SILLY = ".nfs" + "0" * 24
WHERE = """
    print(os.pread(file.fileno(), 9, 0), os.fstat(file.fileno()).st_dev == os.stat(".").st_dev)
"""


def test_a_spawn_pool_on_an_old_kernel(old_host, new_desk):
    desk = new_desk(old_host)
    job = desk.script("""
        import multiprocessing
        del sys.modules["__main__"].__file__
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            print(pool.map(abs, [-1]))
            pause(0)
            print(pool.map(abs, [-2]))
    """)
    desk.reach(desk.start(job, "--io-uring"), 0).evict()
    desk.finish(job, "--io-uring")
    desk.assert_continued(job)


@pytest.mark.parametrize("folder", [".", "gone/too"])
def test_a_deleted_file_stays_out_of_memory_where_there_is_no_tmpfile(old_host, new_desk, folder):
    desk = new_desk(old_host)
    job = desk.script(f"""
    import shutil
    os.makedirs("{folder}", exist_ok=True)
    file = open("{folder}/scratch", "w+b", buffering=0)
    file.write(b"kept"); os.unlink(file.name); shutil.rmtree("gone", ignore_errors=True)
    pause(0){WHERE}""")
    desk.reach(desk.start(job, "--io-uring"), 0).evict()
    desk.finish(job, "--io-uring")
    assert (desk.read("out"), desk.read("starts")) == ("b'kept' True\n", "x")
    assert list(desk.folder.glob(".reprise*")) == []


def test_a_file_that_nfs_has_renamed_comes_back_deleted_and_in_its_folder(desk):
    job = desk.script(f"""
    file = open("scratch", "w+b", buffering=0)
    file.write(b"kept"); os.link("scratch", "{SILLY}"); os.unlink("scratch")
    pause(0); pause(1){WHERE}""")
    desk.reach(desk.start(job), 0).evict()
    (desk.folder / SILLY).unlink()
    desk.reach(desk.start(job), 1).evict()
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("b'kept' True\n", "x")
    assert list(desk.folder.glob(".*")) == []


def test_a_file_with_a_second_name_is_still_that_file(desk, elsewhere):
    """Its folder takes no link, and has every name that CRIU could want for one."""
    job = desk.script("""
        os.mkdir("full")
        file = open("full/first", "w+b", buffering=0)
        os.link("full/first", "full/second"); os.unlink("full/first")
        for number in range(200):
            open(f"full/link_remap.{number}", "w").close()
        for step in range(3):
            os.pwrite(file.fileno(), b"%d" % step, 0)
            print(open("full/second").read(), len(os.listdir("full")))
            pause(step)
    """)
    twice_evicted(desk, elsewhere, job)


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_a_name_in_another_folder_is_an_obstacle_only_to_a_writer(desk, mode):
    job = desk.script(f"""
        os.mkdir("far"); open("far/data", "w").write("data"); os.link("far/data", "near")
        file = open("near", "{mode}", buffering=0); os.unlink("near")
        pause(0)
        print(file.read())
    """)
    running = desk.reach(desk.start(job), 0)
    if mode == "rb":
        running.evict()
        desk.finish(job)
    else:
        assert "near, which now has a name only in another" in desk.refused("checkpoint", desk.name)
        desk.write("go")
        running.expect(0)
    desk.assert_continued(job)
