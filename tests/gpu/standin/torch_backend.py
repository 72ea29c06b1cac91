"""The back end "standin" for PyTorch without CUDA, which has no NCCL back end of its own."""

import ctypes
import os

import torch
import torch.distributed as dist
from nccl import BYTE, FLOAT, Nccl
from torch._C._distributed_c10d import _create_work_from_future


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._nccl = Nccl(0 if "NCCL_HOSTID" in os.environ else int(os.environ["LOCAL_RANK"]))
        if rank == 0:
            store.set("id", self._nccl.unique_id())
        self._comm = self._nccl.join(store.get("id"), rank, size)

    def getBackendName(self):
        return "standin"

    def allreduce(self, tensors, options=None):
        (tensor,) = tensors
        floats = tensor.float()
        self._call("AllReduce", floats, floats, floats.numel(), FLOAT, 0)
        return _done([tensor.copy_(floats)])

    def broadcast(self, tensors, options):
        (tensor,) = tensors
        self._call("Broadcast", tensor, tensor, tensor.nbytes, BYTE, options.rootRank)
        return _done(tensors)

    def allgather(self, outputs, tensors, options=None):
        (tensor,) = tensors
        self._call("AllGather", tensor, whole := torch.stack(outputs[0]), tensor.nbytes, BYTE)
        return _done([output.copy_(part) for output, part in zip(outputs[0], whole, strict=True)])

    def send(self, tensors, peer, tag):
        self._call("Send", tensors[0], tensors[0].nbytes, BYTE, peer)
        return _done(tensors)

    def recv(self, tensors, peer, tag):
        self._call("Recv", tensors[0], tensors[0].nbytes, BYTE, peer)
        return _done(tensors)

    def barrier(self, opts=None):
        return self.allreduce([torch.zeros(1)])

    def _call(self, name, *words):
        words = [ctypes.c_void_p(w.data_ptr()) if torch.is_tensor(w) else w for w in words]
        self._nccl(name, *words, self._comm, None)
        self._nccl.synchronize()


def _done(tensors):
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


dist.Backend.register_backend("standin", Group, devices=["cpu"])
