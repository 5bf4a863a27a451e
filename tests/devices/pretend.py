"""A device called "pretend": it computes on the CPU, and refuses what a GPU would refuse.

It shows where tensors are, and nothing of speed, memory or a GPU's rounding. Importing it takes
torch's one slot for an outside device for good, so only a process of its own may do that.
"""

import contextlib
from collections import Counter

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

backend_registration._setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE = torch.device("pretend", 0)

# These take indices from the CPU, and `copy_` takes anything.
INDEXED = {"index", "index_put", "index_put_", "_index_put_impl_"}
DECOMPOSITIONS = {"_linalg_eigh", "_linalg_svd", "linalg_qr", "_linalg_solve_ex", "linalg_inv_ex"}
is_apple = False


@contextlib.contextmanager
def rules_of(maker):
    """Those of "mps" are those of "cuda", with no float64 and no decompositions."""
    global is_apple
    is_apple = {"cuda": False, "mps": True}[maker]
    try:
        yield
    finally:
        is_apple = False


class Resident(Tensor):
    """A tensor on the device. Its numbers are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if is_apple and host.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=DEVICE)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _execute(operator, args, kwargs or {})

    # What torch does in C++ for a real device, and does not pass on to a subclass.

    def __repr__(self):
        return f"Resident({self.host})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    def tolist(self):
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.host = other.host


def _to_host(value, strangers):
    if isinstance(value, Resident):
        return value.host
    if isinstance(value, (list, tuple)):
        return [_to_host(inner, strangers) for inner in value]
    if (isinstance(value, Tensor) and value.ndim) or isinstance(value, torch.Generator):
        strangers.append(value)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _to_device(value):
    if isinstance(value, (list, tuple)):
        return type(value)(map(_to_device, value))
    return Resident(value) if isinstance(value, Tensor) else value


def _execute(operator, args, kwargs):
    name, strangers = operator.overloadpacket.__name__, []
    host_args = [
        _to_host(value, [] if place == 1 and name in INDEXED else strangers)
        for place, value in enumerate(args)
    ]
    host_kwargs = {key: _to_host(value, strangers) for key, value in kwargs.items()}
    if strangers and name != "copy_":
        raise RuntimeError(f"{name} mixes this device with a {type(strangers[0])} on the CPU.")
    if is_apple and name in DECOMPOSITIONS:
        raise NotImplementedError(f"This device has no {name}.")
    result = operator(*host_args, **host_kwargs)
    if (kwargs.get("device") or DEVICE).type == "cpu":
        return result
    if operator._schema.is_mutable and isinstance(result, Tensor):
        target = kwargs.get("out", args[0])
        if not isinstance(target, Resident) or target.shape == result.shape:
            return target
    return _to_device(result)


# A tensor that is made from nothing has no `Resident` among its arguments to be dispatched by.
_kernels = torch.library.Library("aten", "IMPL")
_aten = torch.ops.aten
for _maker in (
    _aten.empty.memory_format,
    _aten.empty_strided.default,
    _aten.eye.default,
    _aten.arange.default,
    _aten.arange.start,
    _aten.arange.start_step,
    _aten.linspace.default,
):
    _kernels.impl(_maker, lambda *a, maker=_maker, **k: _execute(maker, a, k), "PrivateUse1")


def _transfer(source, target, non_blocking=False):
    _to_host(target, []).copy_(_to_host(source, []))
    return target


_kernels.impl("_copy_from", _transfer, "PrivateUse1")
# Autocast can be switched on, and casts nothing.
_fallbacks = torch.library.Library("_", "IMPL")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


class Products(TorchDispatchMode):
    """Counts the multiplications in matrix products, by the type of their device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if name in ("mm", "bmm", "mv", "_cdist_forward", "_euclidean_dist"):
            self.counts[result.device.type] += result.numel() * args[0].shape[-1]
        elif name in ("addmm", "baddbmm", "addmv"):
            self.counts[result.device.type] += result.numel() * args[1].shape[-1]
        return result
