"""Tensors that are not one block of memory, as the dense tensors that they are made of: sparse,
quantized and nested ones, and subclasses such as torchao's, which open through __tensor_flatten__.

A *form* is the plain data that says how to put the parts together again."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from .._engine._tensors import derives, dtype_code, tensor_sort, torch
from .._errors import InvalidError
from . import _classes, _containers, _values

Form = dict[str, Any]
_INDICES = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


def _short(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def is_lazy(tensor: Any) -> bool:
    return derives(type(tensor), "torch.nn.parameter", "UninitializedTensorMixin")


def is_composite(tensor: Any) -> bool:
    sort = tensor_sort(type(tensor))
    if sort == "dtensor":
        inner = tensor._local_tensor
        return not hasattr(inner, "trigger_wait") and is_composite(inner)
    if sort != "torch":
        return sort == "composite"
    has_dtype = dtype_code(tensor.dtype) and (tensor.ndim or tensor.dtype != packed_dtype())
    return bool(tensor.layout is not torch().strided or tensor.is_nested or not has_dtype)


def packed_dtype() -> Any:
    return getattr(torch(), "float4_e2m1fn_x2", None)


def is_quantized(form: Form) -> bool:
    """Whether its float parts are scales, which a cast must not round."""
    return form["sort"] in ("quantized", "subclass")


def _split_subclass(tensor: Any) -> tuple[Form, dict[str, Any]]:
    names, context = tensor.__tensor_flatten__()
    try:
        encoded = _values.encode(context)
    except _values.NotPlain:
        raise InvalidError(
            f"this {type(tensor).__qualname__} has settings that only pickle can hold"
        ) from None
    form = {"sort": "subclass", "class": _classes.name_of(type(tensor)), "context": encoded}
    return {**form, "stride": list(tensor.stride())}, {n: getattr(tensor, n) for n in names}


def _split_quantized(tensor: Any) -> tuple[Form, dict[str, Any]]:
    form, parts = {"sort": "quantized"}, {"int_repr": tensor.int_repr()}
    if tensor.qscheme() in (torch().per_tensor_affine, torch().per_tensor_symmetric):
        return {**form, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}, parts
    parts["scales"] = tensor.q_per_channel_scales()
    parts["zero_points"] = tensor.q_per_channel_zero_points()
    return {**form, "axis": tensor.q_per_channel_axis()}, parts


def _split(tensor: Any) -> tuple[Form, dict[str, Any]]:
    layout = _short(tensor.layout)
    if tensor.is_nested and layout == "jagged":
        parts = {"values": tensor.values(), "offsets": tensor.offsets()}
        lengths = {} if tensor.lengths() is None else {"lengths": tensor.lengths()}
        return {"sort": layout, "dim": tensor._ragged_idx}, {**parts, **lengths}
    if tensor_sort(type(tensor)) == "composite":
        return _split_subclass(tensor)
    tensor = tensor.detach()
    if tensor.is_nested:
        return {"sort": "nested"}, {str(index): each for index, each in enumerate(tensor.unbind())}
    if tensor.is_quantized:
        return _split_quantized(tensor)
    if layout == "sparse_coo":
        form = {"sort": layout, "coalesced": tensor.is_coalesced()}
        return form, {"indices": tensor._indices(), "values": tensor._values()}
    if layout in _INDICES:
        return {"sort": layout}, {n: getattr(tensor, n)() for n in (*_INDICES[layout], "values")}
    if layout != "strided":
        raise InvalidError(f"the layout {layout} is not supported: save its to_dense()")
    memory = tensor.conj() if tensor.is_conj() else tensor
    bits = memory.view(getattr(torch(), f"uint{8 * tensor.itemsize}"))
    return {"sort": "bits", "conjugate": tensor.is_conj()}, {"bits": bits}


def split(tensor: Any) -> tuple[Form, dict[str, Any]]:
    """Its form, and its parts by name. Those of a subclass may be composite themselves."""
    if is_lazy(tensor):
        form = {"sort": "lazy", "is_parameter": isinstance(tensor, torch().nn.Parameter)}
        return {**form, "dtype": _short(tensor.dtype)}, {}
    form, parts = _split(tensor)
    shape = {} if tensor.is_nested else {"shape": list(tensor.shape)}
    return {**form, **shape, "dtype": _short(tensor.dtype)}, parts


def _is_subclass(kind: type) -> bool:
    return tensor_sort(kind) == "composite" and hasattr(kind, "__tensor_unflatten__")


def _join_quantized(form: Form, parts: dict[str, Any], dtype: Any) -> Any:
    data = parts["int_repr"].contiguous()
    if "axis" in form:
        settings = {"scales": parts["scales"], "zero_points": parts["zero_points"]}
        make, settings["axis"] = torch()._empty_per_channel_affine_quantized, form["axis"]
    else:
        settings = {"scale": form["scale"], "zero_point": form["zero_point"]}
        make = torch()._empty_affine_quantized
    tensor = make(form["shape"], **settings, dtype=dtype, device=data.device)
    memory = data.new_empty(0, dtype=torch().uint8).set_(tensor.untyped_storage())
    memory[: data.nbytes] = data.reshape(-1).view(torch().uint8)
    return tensor


def join(form: Form, parts: dict[str, Any]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that these sorts are in beta, or deprecated
        return _join(form, parts, _values.decode({"torch.dtype": form["dtype"]}))


def _join(form: Form, parts: dict[str, Any], dtype: Any) -> Any:
    sort, library = form["sort"], torch()
    if sort == "subclass":
        kind = _classes.find(form["class"], _is_subclass)
        if isinstance(kind, _classes.Call):
            arguments = (parts, _values.decode(form["context"]), form["shape"], form["stride"])
            return _classes.call_method(kind, "__tensor_unflatten__", *arguments)
        shape, stride = library.Size(form["shape"]), tuple(form["stride"])
        return kind.__tensor_unflatten__(parts, _values.decode(form["context"]), shape, stride)
    if sort == "lazy":
        nn = library.nn
        lazy = nn.UninitializedParameter if form["is_parameter"] else nn.UninitializedBuffer
        return lazy(dtype=dtype)
    if sort == "quantized":
        return _join_quantized(form, parts, dtype)
    if sort == "jagged":
        return library.nested.nested_tensor_from_jagged(**parts, jagged_dim=form["dim"])
    if sort == "nested":
        return library.nested.nested_tensor(list(parts.values()), dtype=dtype)
    if sort == "bits":
        return parts["bits"].view(dtype).conj() if form["conjugate"] else parts["bits"].view(dtype)
    # The checks keep bad indices from reaching memory that is not the tensor's.
    if sort == "sparse_coo":
        return library.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            form["shape"],
            is_coalesced=form["coalesced"],
            check_invariants=True,
        )
    if sort not in _INDICES:
        raise InvalidError(f"a {sort} tensor needs a newer release of Chunkpoint")
    arrays = (parts[name] for name in (*_INDICES[sort], "values"))
    layout = getattr(library, sort)
    return library.sparse_compressed_tensor(
        *arrays, form["shape"], layout=layout, check_invariants=True
    )


def replace(tensor: Any, new: Any) -> Any:
    """Makes `tensor`, which others refer to, into `new`, whatever sort of tensor either is. Returns
    another object for what it was."""
    has_gradient = tensor.requires_grad and (new.is_floating_point() or new.is_complex())
    if isinstance(tensor, torch().nn.Parameter):
        new = torch().nn.Parameter(new, requires_grad=has_gradient)
    else:
        new = new.detach().requires_grad_(has_gradient)
    if tensor_sort(type(tensor)) != "composite":  # a subclass's attributes are its parts
        vars(new).update({**vars(tensor), **vars(new)})
    if tensor_sort(type(tensor)) == tensor_sort(type(new)) == "torch":
        new.__class__ = type(tensor)
    swap(tensor, new)
    return new


def swap(one: Any, other: Any) -> None:
    """torch.utils.swap_tensors refuses a tensor that has views or weak references, as the weights
    of an RNN and of weight_norm do. Here those are meant to stay with the object."""
    slots = {*_containers.slots(type(one)), *_containers.slots(type(other))}
    held = [{n: getattr(each, n) for n in slots if hasattr(each, n)} for each in (other, one)]
    torch()._C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = type(other), type(one)
    one.__dict__, other.__dict__ = vars(other), vars(one)
    for tensor, fields in zip((one, other), held):
        _containers.set_fields(tensor, fields.items())
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(one, name):  # setting them tells autograd of them again
            setattr(one, name, hooks)


def local(tensor: Any) -> Any:
    return tensor._local_tensor if tensor_sort(type(tensor)) == "dtensor" else tensor


def clone(tensor: Any) -> Any:
    """Not every subclass has a clone() of its own."""
    if not is_composite(tensor) or tensor_sort(type(tensor)) == "dtensor":
        return tensor.detach().clone()
    form, parts = split(tensor)
    return join(form, {name: clone(part) for name, part in parts.items()})


def dense_parts(tensor: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """This rank's dense tensors within any tensor, by their names below `name`."""
    tensor = local(tensor)
    if not is_composite(tensor):
        yield name, tensor
        return
    for inner, part in split(tensor)[1].items():
        yield from dense_parts(part, f"{name}.{inner}")


def same(one: Any, other: Any) -> bool:
    """Whether two tensors on one rank have the same form and bits."""
    one, other = local(one), local(other)
    if is_composite(one) or is_composite(other):
        if not is_composite(one) or not is_composite(other):
            return False
        (form, parts), (other_form, others) = split(one), split(other)
        alike = form == other_form and parts.keys() == others.keys()
        return alike and all(same(part, others[name]) for name, part in parts.items())
    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and bool(torch().equal(as_bytes(one).cpu(), as_bytes(other).cpu()))


def as_bytes(tensor: Any) -> Any:
    plain = tensor.detach().as_subclass(torch().Tensor).resolve_conj().resolve_neg()
    if plain.itemsize == 1:  # the narrowest dtypes have no copy of their own
        plain = plain.view(torch().uint8)
    flat = plain.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch().uint8)
