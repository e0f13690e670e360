"""Tensors in host memory that behave as CUDA's do, in what they refuse and in when they wait."""

import ctypes
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .card import DEVICE

_as_plain_tensors = torch._C.DisableTorchFunctionSubclass
_to = torch.Tensor.to

_BYTES_WATCHED = 1 << 16  # of each copy from pinned memory
_FACTORIES = ("empty", "empty_like", "zeros", "ones", "full", "arange", "tensor", "rand", "randn")
_READ_NO_VALUES = {
    *("__get__", "__len__", "__hash__", "size", "stride", "dim", "numel", "element_size"),
    *("untyped_storage", "data_ptr", "is_contiguous", "is_floating_point", "is_complex"),
}
_NEED_VALUES_ON_THE_HOST = {
    *("item", "tolist", "nonzero", "equal", "unique", "masked_select", "__repr__"),
    *("__bool__", "__int__", "__float__", "__index__", "__format__"),
}
_MAY_DO_NOTHING = {"to", "contiguous", "flatten", "float", "long", "resolve_conj"}
_TAKE_HOST_TENSORS = {"__getitem__", "__setitem__", "copy_"}


class CudaTensor(torch.Tensor):
    card = None  # the one that is installed
    device, is_cuda, is_cpu = DEVICE, True, False

    def record_stream(self, stream):
        self.card.block_of(self.untyped_storage()).recorded.add(stream)

    def cpu(self):
        host = host_view(self).clone()
        self.card.current_stream().synchronize()
        self.card.count("bytes downloaded", host.nbytes)
        return host

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.cpu().numpy(force=True)

    def __array__(self, *args, **kwargs):
        return self.numpy()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with _as_plain_tensors():
            result = function(*args, **kwargs)
            if name not in _READ_NO_VALUES:
                given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
                if not _is_a_view(name, result, given[0]):
                    _check_operation(cls.card, name, given)
        if name == "copy_":
            return result
        if isinstance(result, torch.Tensor):
            return on_card(result)
        return tree_map_only(torch.Tensor, on_card, result)


def _is_a_view(name, result, first):
    if not isinstance(result, torch.Tensor) or (result is first and name not in _MAY_DO_NOTHING):
        return False
    return result.untyped_storage() is first.untyped_storage()


def _check_operation(card, name, given):
    card.count("operations")
    on_host = [one for one in given if not one.is_cuda and one.ndim]
    if on_host and (name not in _TAKE_HOST_TENSORS or (name != "copy_" and given[0].is_cpu)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    for tensor in given:
        if tensor.is_cuda:
            card.check_use(tensor.untyped_storage())
    indices = {"__getitem__": given[1:], "__setitem__": given[1:-1]}.get(name, ())
    by_mask = any(index.dtype == torch.bool for index in indices)
    if on_host or by_mask or name in _NEED_VALUES_ON_THE_HOST:
        card.current_stream().synchronize()


def on_card(tensor):
    """The same memory, counted as the device's from here on."""
    with _as_plain_tensors():
        CudaTensor.card.block_of(tensor.untyped_storage())
        return tensor if isinstance(tensor, CudaTensor) else tensor.as_subclass(CudaTensor)


def host_view(tensor):
    """The same memory as a plain tensor, for whoever stands in for a kernel that reads it."""
    with _as_plain_tensors():
        CudaTensor.card.check_use(tensor.untyped_storage())
        return tensor.as_subclass(torch.Tensor)


def _moved(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    dtype, to_card = dtype or tensor.dtype, device is not None and device.type == "cuda"
    if isinstance(tensor, CudaTensor):
        if device is not None and not to_card:
            return _to(tensor.cpu(), device, dtype)
        return _to(tensor, dtype, copy=copy)
    if not to_card:
        return _to(tensor, *args, copy=copy, **kwargs)
    card, pinned = CudaTensor.card, _pinned_storage(tensor)
    card.count(f"{'pageable' if pinned is None else 'pinned'} bytes uploaded", tensor.nbytes)
    card.count("uploads")
    stream, result = card.current_stream(), on_card(_to(tensor, dtype, copy=True))
    # The driver may also wait for the stream before it copies from pageable memory.
    if not non_blocking or (pinned is None and not stream.is_side):
        stream.synchronize()
    elif pinned is not None and stream.is_side:
        # As a DMA engine does, it knows only the address, and so keeps no buffer on loan.
        source = partial(ctypes.string_at, tensor.data_ptr(), min(tensor.nbytes, _BYTES_WATCHED))
        before = source()
        stream.begin_copy(lambda still_mapped=pinned: source() == before)
    return result


def _made(make, *args, device=None, pin_memory=False, **kwargs):
    if device is not None and torch.device(device).type == "cuda":
        return on_card(make(*args, **kwargs))
    tensor = make(*args, device=device, **kwargs)
    if pin_memory:
        with CudaTensor.card.lock:
            CudaTensor.card.pinned[tensor.data_ptr()] = tensor.untyped_storage()
    return tensor


def _pinned_storage(tensor):
    with CudaTensor.card.lock:
        pinned, address = list(CudaTensor.card.pinned.items()), tensor.data_ptr()
    for _, storage in pinned:
        storage._fix_weakref()  # or torch 2.4 frees a storage that only this reference holds
    return next((one for start, one in pinned if start <= address < start + one.nbytes()), None)


def _pinned_copy(tensor):
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def install(card, patch):
    CudaTensor.card = card  # and it stays, for tensors that outlive their test
    patch.setattr(torch.Tensor, "to", _moved)
    patch.setattr(torch.Tensor, "is_pinned", lambda tensor: _pinned_storage(tensor) is not None)
    patch.setattr(torch.Tensor, "pin_memory", _pinned_copy)
    for name in _FACTORIES:
        patch.setattr(torch, name, partial(_made, getattr(torch, name)))
