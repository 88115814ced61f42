"""A second device, `sim`, that computes on the CPU but behaves as a GPU does.

It refuses to mix with CPU tensors, has a random generator of its own, and logs each operator and each transfer.
`Graph` records and replays its operators.
Importing this module registers it with PyTorch for good, so its tests run in a process of their own.
"""
import ctypes
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

import torch
import torchgen
import yaml
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU = torch.ops.aten, torch.device('cpu')
operators = set()  # Every one that reached the device
transfers = Counter()  # 'upload' joins the device's queue; 'blocking upload' and 'wait' stall the host


class Module:
    "What `torch.cuda` is to CUDA."
    generator, free, largest_block = torch.Generator(), 2**34, 2**34
    has_float64 = False  # as on MPS
    launch_count = 0  # Of operators launched from Python
    def is_initialized(self): return True
    def is_available(self): return True
    def _is_in_bad_fork(self): return False
    def current_device(self): return 0
    def device_count(self): return 1
    def synchronize(self, device=None): pass
    def empty_cache(self): pass
    def get_amp_supported_dtype(self): return [torch.float16, torch.bfloat16]
    def manual_seed(self, seed): self.generator.manual_seed(seed)
    manual_seed_all = manual_seed
    def get_rng_state(self, device=None): return self.generator.get_state()
    def set_rng_state(self, state, device=None): self.generator.set_state(state)
    def mem_get_info(self, device=None): return self.free, 2**34
    def memory_reserved(self, device=None): return 0
    def memory_allocated(self, device=None): return 0


module = Module()
_setup_privateuseone_for_python_backend('sim', module)
SIM = torch.device('sim', 0)

_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_pointer.restype, _pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


def _on_device(x):
    "A `sim` tensor on the memory of the CPU tensor `x`, by way of a DLPack capsule whose device is rewritten."
    if x.untyped_storage().nbytes() > module.largest_block: raise torch.OutOfMemoryError('sim out of memory')
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    capsule = torch.utils.dlpack.to_dlpack(whole if whole.numel() else torch.empty(1, dtype=x.dtype))
    ctypes.c_int32.from_address(_pointer(capsule, b'dltensor') + 8).value = 12  # kDLExtDev
    return _as_cpu_kernel(aten.as_strided.default, torch.from_dlpack(capsule), x.shape, x.stride(), x.storage_offset())


def _as_cpu_kernel(op, *args, **kwargs):
    "For operators that only make a view, and so never look at the device."
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def _on_host(x):
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())


def tree_map(function, tree):
    "Much quicker than PyTorch's own, for the few containers that operators take."
    if isinstance(tree, dict): return {name: tree_map(function, value) for name, value in tree.items()}
    if isinstance(tree, list): return [tree_map(function, value) for value in tree]
    return tuple([tree_map(function, value) for value in tree]) if type(tree) is tuple else function(tree)


def tree_leaves(tree):
    leaves = []
    tree_map(leaves.append, tree)
    return leaves


def _is_sim(o): return isinstance(o, torch.Tensor) and not o.is_cpu and o.device == SIM


@contextmanager
def _own_generator():
    state = torch.get_rng_state()
    torch.set_rng_state(module.generator.get_state())
    try: yield
    finally:
        module.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(state)


_pinned = set()
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
_WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount)


def _check_and_count(op, args, tensors):
    name, hosted = op.overloadpacket, [o for o in tensors if not _is_sim(o)]
    if name is aten.copy_:
        target, source, non_blocking = (*args, False)[:3]
        if not _is_sim(target): transfers['wait'] += 1
        elif hosted: transfers['upload' if non_blocking and source.data_ptr() in _pinned else 'blocking upload'] += 1
    elif name in _INDEXING and _is_sim(args[0]):
        transfers['blocking upload'] += any(o.ndim for o in hosted)
        transfers['wait'] += any(o is not None and o.dtype == torch.bool for o in args[1])
    elif any(o.ndim for o in hosted):
        raise RuntimeError(f'Expected all tensors to be on the same device, but {op} got sim and cpu')
    if name in _WAITING: transfers['wait'] += 1
    if not module.has_float64 and any(_is_sim(o) and o.dtype == torch.float64 for o in tensors):
        raise TypeError(f'{op}: MPS has no float64')


def _kernel(op, *args, **kwargs):
    operators.add(op)
    module.launch_count += not op.is_view
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        if op.is_view or op.overloadpacket is aten.set_: return _as_cpu_kernel(op, *args, **kwargs)
        # The dispatcher has unwrapped any number that stood for a tensor.
        args = [torch.tensor(o) if isinstance(o, int | float) and isinstance(declared.type, torch.TensorType) else o
                for o, declared in zip(args, op._schema.arguments, strict=False)]
        tensors = [o for o in tree_leaves((args, kwargs)) if isinstance(o, torch.Tensor)]
        transfer_count = transfers.total()
        _check_and_count(op, args, tensors)
        if Graph.active:
            if transfers.total() > transfer_count: raise RuntimeError(f'{op} is not permitted during a capture')
            Graph.active.note_inputs(tensors)
        twins = {id(o): _on_host(o) for o in tensors if _is_sim(o)}
        for argument in op._schema.arguments:  # an `out` may have to grow, which borrowed memory cannot
            if argument.is_out and _is_sim(out := kwargs[argument.name]) and not out.numel():
                twins[id(out)] = torch.empty(0, dtype=out.dtype)
        move = lambda o: CPU if isinstance(o, torch.device) else twins.get(id(o), o)
        call = partial(op, *tree_map(move, args), **tree_map(move, kwargs))
        if torch.Tag.nondeterministic_seeded in op.tags:
            with _own_generator(): result = call()
        else: result = call()
        given = {id(twins.get(id(o), o)): o for o in tensors}

        def back(o):
            if not isinstance(o, torch.Tensor): return o
            if id(o) not in given: return _on_device(o)
            if given[id(o)].shape != o.shape: given[id(o)].data = _on_device(o)
            return given[id(o)]
        outputs = tree_map(back, result)
        if Graph.active: Graph.active.note_call(op, call.args, call.keywords, result, outputs)
        return outputs


_libraries = torch.library.Library('_', 'IMPL'), torch.library.Library('aten', 'IMPL')
_libraries[0].fallback(_kernel, 'PrivateUse1')
# These have portable forms that only pass the work on, to operators that no built-in device uses.
for _op in (aten.copy_.default, aten.convolution.default, aten.convolution_backward.default,
            aten.native_group_norm.default, aten.native_layer_norm.default):
    _libraries[1].impl(_op, partial(_kernel, _op), 'PrivateUse1')


def _in_half_precision(op, *args):
    dtype = torch.get_autocast_dtype('sim')
    half = lambda o: o.to(dtype) if isinstance(o, torch.Tensor) else o
    with torch.autocast('sim', enabled=False): return op(*map(half, args))


_libraries[0].fallback(torch.library.fallthrough_kernel, 'AutocastPrivateUse1')
for _op in aten.conv2d.default, aten.linear.default:
    _libraries[1].impl(_op, partial(_in_half_precision, _op), 'AutocastPrivateUse1')


def _pin_memory(x):
    _pinned.add((pinned := x.clone()).data_ptr())
    return pinned


torch.Tensor.pin_memory = _pin_memory
_deepcopy = torch.Tensor.__deepcopy__  # it copies the storage, which takes an allocator that this device lacks
torch.Tensor.__deepcopy__ = lambda x, memo: x.clone() if _is_sim(x) else _deepcopy(x, memo)
torch._tensor_str.tensor_totype = torch.Tensor.float  # printing avoids float64 for MPS too
# Saved tensors load on the CPU, whatever `map_location` says.
torch.serialization.register_package(0, lambda storage: None,
                                     lambda storage, place: storage if 'sim' in place else None)


@contextmanager
def counting():
    "The transfers made inside the block."
    before, made = transfers.copy(), Counter()
    yield made
    made.update(transfers - before)


def without_kernel(backend):
    "The logged operators that PyTorch's own dispatch table gives no kernel on `backend`, 'CUDA' or 'MPS'."
    backends = {op: _dispatch_table()[op.name().removeprefix('aten::')] for op in operators}
    return sorted(str(op) for op in operators if not backends[op] & {backend, 'any'})


@cache
def _dispatch_table():
    entries = yaml.load((Path(torchgen.__file__).parent / 'packaged/ATen/native/native_functions.yaml').read_text(),
                        yaml.CSafeLoader)
    entries = {entry['func'].partition('(')[0]: entry for entry in entries}

    def backends(entry):
        keys = {key for line in entry.get('dispatch', ()) for key in line.split(', ')}
        if 'structured_delegate' in entry: return keys | backends(entries[entry['structured_delegate']])
        if 'ufunc_inner_loop' in entry: keys.add('CUDA')
        return keys | {'any'} if any(key.startswith('Composite') for key in keys) else keys
    return {name: backends(entry) for name, entry in entries.items()}


def _get_address(x): return x.untyped_storage().data_ptr()
def _as_bytes(x): return torch.empty(0, dtype=torch.uint8).set_(_on_host(x).untyped_storage())


class Graph:
    """What a CUDA graph is to CUDA: a list of operators on fixed addresses, with every Python value frozen.

    Capture leaves no trace, and refuses transfers. The memory that it allocates is filled with NaN before each replay,
    and a replay fails if any other memory that it uses has been freed.
    """
    active = None  # The graph that is being captured

    def __init__(self, device): self.calls, self.pool, self.external, self.backups = [], {}, {}, []
    def use_stream(self): return nullcontext()

    def capture(self, function):
        Graph.active, seed = self, module.generator.get_state()
        try: return function()
        finally:
            Graph.active = None
            module.generator.set_state(seed)
            with torch.inference_mode():
                for memory, backup, _ in self.backups: memory.copy_(backup)
            self.backups = []

    def note_inputs(self, tensors):
        for x in filter(_is_sim, tensors):
            if (address := _get_address(x)) in self.pool or address in self.external: continue
            self.external[address] = StorageWeakRef(x.untyped_storage())
            self.backups.append((_as_bytes(x), _as_bytes(x).clone(), x))

    def note_call(self, op, args, kwargs, result, outputs):
        "`args`, `kwargs` and `result` are on the host, and `outputs` are the same results on the device."
        new = [x for x in tree_leaves(outputs) if _is_sim(x) and _get_address(x) not in self.external]
        self.pool.update({_get_address(x): x.untyped_storage() for x in new if _get_address(x) not in self.pool})
        is_known = lambda x: _get_address(x) in self.pool or _get_address(x) in self.external
        freeze = lambda x: x.clone() if isinstance(x, torch.Tensor) and not is_known(x) else x
        args, kwargs = tree_map(freeze, (args, kwargs))
        self.calls.append((op, args, kwargs, tree_leaves(result)))

    @torch.inference_mode()
    def replay(self):
        if any(storage.expired() for storage in self.external.values()):
            raise RuntimeError('The graph uses memory that has been freed')
        for storage in self.pool.values():
            memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
            torch.empty(0, dtype=torch.uint8).set_(memory).fill_(255)
        with _own_generator():
            for op, args, kwargs, buffers in self.calls:
                for buffer, value in zip(buffers, tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(buffer, torch.Tensor) and buffer is not value: buffer.copy_(value)
        transfers['replay'] += 1
