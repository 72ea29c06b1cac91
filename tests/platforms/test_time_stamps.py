"""File systems whose stamps are coarse, or come from another clock than the node's."""

import os
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_agent.files.skew import Skew
from reprise_agent.files.view import view_of
from reprise_agent.linux.credentials import User
from tests.platforms.imitations import ext4

SECOND = 10**9
MOMENTS = st.integers(10**18, 10**18 + 3600 * SECOND)


@settings(derandomize=True)
@given(
    offset=st.integers(-600 * SECOND, 600 * SECOND),
    step=st.sampled_from([1, 4_000_000, 10_000_000, SECOND]),
    probed=MOMENTS,
    delays=st.tuples(*[st.integers(0, SECOND // 10)] * 2),
    changed=MOMENTS,
)
def test_a_change_is_placed_right_whatever_the_server_s_clock(
    offset, step, probed, delays, changed
):
    def stamp(moment):
        return (moment + offset) // step * step

    skew = Skew.measured(probed - delays[0], stamp(probed), probed + delays[1])
    assert skew.may_be_after(stamp(changed), changed)
    assert not skew.is_after(stamp(changed), changed)
    assert skew.is_after(stamp(changed), changed - 3 * SECOND)
    assert not skew.may_be_after(stamp(changed), changed + 3 * SECOND)


def test_whole_seconds_hide_no_file(own_site):
    host = own_site.add_host("a")
    with ext4(host, "-I", "128") as folder, view_of(host.pid, User.current()) as view:
        time.sleep((0.5 - time.time()) % 1)  # Far from the stamp that it will get.
        began, path = time.time_ns(), os.fsencode(f"{folder}/early")
        host.path(f"{folder}/early").touch()
        status = view.status(path)
        assert status.st_ctime_ns % SECOND == 0
        assert view.changed_since(path, status, began)
        assert not view.changed_since(path, status, status.st_ctime_ns + 3 * SECOND)
