"""A link among a job's files reaches no further than its user does."""

import os

import pytest

from tests.desk import stages


def secret_of(desk):
    """Its bytes cannot be compressed out of sight."""
    (path := desk.write("secret", mode=0o600)).write_bytes(os.urandom(400))
    return path


def test_links_travel_as_links_and_what_they_name_stays_out_of_the_image(desk, elsewhere, bob):
    secret, own, key = secret_of(bob), secret_of(desk), desk.host.path("/etc/reprise/site.key")
    folder, job = f"/tmp/{desk.name}", stages(1)
    targets = {"file": secret, "folder": bob.folder, "key": "/etc/reprise/site.key"}
    desk.shell(f"mkdir {folder}; cp {own} {folder}/own")
    for name, target in targets.items():
        desk.run(["ln", "-s", target, f"{folder}/{name}"])
    flags = [f"--carry={folder}", "--no-encrypt"]
    desk.start(job, *flags).wait_for("stage 0").evict()

    image = b"".join(pack.read_bytes() for pack in desk.stored("packs/*"))
    assert own.read_bytes() in image
    for hidden in (secret.read_bytes(), key.read_bytes().strip(), bytes.fromhex(key.read_text())):
        assert hidden not in image
    elsewhere.finish(job, *flags)
    desk.assert_continued(job)
    for name, target in targets.items():
        assert os.readlink(elsewhere.host.path(f"{folder}/{name}")) == str(target)


@pytest.mark.slow
def test_carry_cannot_name_its_way_into_another_users_folder(desk, bob):
    secret = secret_of(bob)
    desk.run(["ln", "-s", bob.folder, "way"])
    flags = ["--carry=way/secret", "--carry=way/", f"--carry={secret}"]
    desk.start(stages(1), *flags, "--no-encrypt").wait_for("stage 0")
    desk.reprise("checkpoint", desk.name, check=False)
    assert not any(secret.read_bytes() in pack.read_bytes() for pack in desk.stored("packs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["r", "r+", "a"])
def test_an_open_file_that_has_become_a_link_is_not_opened_through_it(desk, bob, mode):
    secret = secret_of(bob)
    bob.folder.chmod(0o755)
    before, mine = (secret.read_bytes(), secret.stat()), "m" * secret.stat().st_size
    desk.write("data", mine)
    job = desk.script(f"""
        file = open("data", "{mode}")
        pause(0)
        print(os.fstat(file.fileno()).st_uid == os.getuid())
        file.writable() and file.write("written")
        file.close()
    """)
    desk.reach(desk.start(job), 0).evict()
    desk.shell(f"ln -sf {secret} data")
    if mode != "r":
        assert f"{desk.folder}/data" in desk.start(job).expect(125).said
    if mode != "a":  # A log that somebody has replaced is left as it is.
        desk.finish(job, *["--accept-changed-files"] * (mode == "r+"))
        assert (desk.read("out"), desk.read("starts")) == ("True\n", "x")
    after = secret.stat()
    assert (secret.read_bytes(), after.st_ctime_ns) == (before[0], before[1].st_ctime_ns)
