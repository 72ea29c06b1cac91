"""Usage: chooser.py CHOICE... Makes choices at its start, as libraries do, and keeps to them."""

import ctypes
import errno
import os
import sys

from steps import pause, started


def instructions():
    """OpenSSL multiplies with ADX if the first processor had it."""
    crypto = ctypes.CDLL("libcrypto.so.3")
    crypto.BN_CTX_new.restype = ctypes.c_void_p
    crypto.BN_bn2hex.restype = ctypes.c_char_p
    context = ctypes.c_void_p(crypto.BN_CTX_new())

    def number(value):
        crypto.BN_hex2bn(ctypes.byref(made := ctypes.c_void_p()), b"%x" % value)
        return made

    def power(step):
        operands = map(number, (3**600 + step, 5**400, 7**729))
        crypto.BN_mod_exp(result := number(0), *operands, context)
        return crypto.BN_bn2hex(result)[:8].decode()

    return power


def registers():
    """The loader saves them when a function is first called, in the room that it measured."""
    calls = [os.getpgrp, os.getloadavg, os.ctermid, os.sched_yield]
    return lambda step: calls[step]() is NotImplemented


def system_calls():
    """fchmodat2 came with Linux 6.6."""
    libc = ctypes.CDLL(None, use_errno=True)

    def newer(_):
        if libc.syscall(452, -100, b"starts", 0o644, 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    try:
        newer(0)
    except OSError as error:
        if error.errno == errno.ENOSYS:
            return lambda _: os.chmod("starts", 0o644)
        raise
    return newer


def matrices():
    """NumPy and OpenBLAS choose their kernels as they are loaded."""
    import numpy

    def product(step):
        matrix = numpy.arange(64.0 * 64).reshape(64, 64) + step
        return (matrix @ matrix).sum()

    return product


started()
choices = [globals()[name]() for name in sys.argv[1:]]
for step in range(4):
    print(step, *(choice(step) for choice in choices))
    pause(step)
