"""An XLA custom call whose handler is a Python function. The layouts are `xla/ffi/api/c_api.h`'s.

JAX's own callbacks would keep a program from being stored on disk.
"""

from collections.abc import Callable
from ctypes import (
    CFUNCTYPE,
    POINTER,
    PYFUNCTYPE,
    Structure,
    byref,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
    cast,
    sizeof,
    string_at,
)
from typing import Any

import jax

# It gets the call's one attribute, the addresses of its operands and results, and its stream.
type Handler = Callable[[bytes, list[int], int], None]

_VERSION = 0, 4
_METADATA, _COMMAND_BUFFER_COMPATIBLE, _INTERNAL_ERROR = 1, 1, 13


def _struct(**fields: Any) -> Any:
    return type("Struct", (Structure,), {"_fields_": list(fields.items())})


_HEADER: dict[str, Any] = {"size": c_size_t, "extension": c_void_p}
_Version = _struct(**_HEADER, major=c_int, minor=c_int)
_Metadata = _struct(size=c_size_t, version=_Version, traits=c_uint32)
_Extension = _struct(size=c_size_t, kind=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Buffer = _struct(**_HEADER, dtype=c_int, data=c_size_t)
_Buffers = _struct(**_HEADER, count=c_int64, kinds=c_void_p, items=POINTER(POINTER(_Buffer)))
_String = _struct(start=c_void_p, length=c_size_t)
_Strings = _struct(
    **_HEADER, count=c_int64, kinds=c_void_p, names=c_void_p, items=POINTER(POINTER(_String))
)
_StreamQuery = _struct(**_HEADER, context=c_void_p, stream=c_size_t)
_Error = _struct(**_HEADER, message=c_char_p, code=c_int)
_Function = PYFUNCTYPE(c_void_p, c_void_p)  # it returns an error, or null
_Api = _struct(
    **_HEADER,
    version=_Version,
    internal=c_void_p,
    create_error=_Function,
    others=c_void_p * 3,
    get_stream=_Function,
)
_Frame = _struct(
    size=c_size_t,
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Strings,
)

_registered: list[Any] = []  # XLA keeps only their addresses


def register(name: str, handler: Handler, platform: str = "CUDA") -> None:
    """In a CUDA graph, the handler runs only when the call's buffers have moved."""

    @CFUNCTYPE(c_void_p, POINTER(_Frame))
    def call(pointer: Any) -> int | None:
        frame = pointer.contents
        api = frame.api.contents
        if frame.extension and frame.extension.contents.kind == _METADATA:
            metadata = frame.extension.contents.metadata.contents
            metadata.version = _Version(sizeof(_Version), None, *_VERSION)
            metadata.traits = _COMMAND_BUFFER_COMPATIBLE
            return None
        try:
            query = _StreamQuery(sizeof(_StreamQuery), None, frame.context)
            if platform == "CUDA" and (failure := api.get_stream(byref(query))):
                return failure
            attribute = frame.attributes.items[0].contents
            buffers = (b for own in (frame.operands, frame.results) for b in own.items[: own.count])
            addresses = [buffer.contents.data for buffer in buffers]
            handler(string_at(attribute.start, attribute.length), addresses, query.stream)
        except BaseException as error:  # ctypes would print it, and report success
            message = f"{name}: {error!r}".encode()
            return api.create_error(byref(_Error(sizeof(_Error), None, message, _INTERNAL_ERROR)))
        return None

    _registered.append(call)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(cast(call, c_void_p)), platform)
