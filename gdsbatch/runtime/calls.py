"""Making a whole table of C calls without returning to Python in between.

A thread that calls C from Python must take the GIL again after every call, and on fast storage
that wait costs more than the call. So the calls are listed in a NumPy table, and a loop of machine
code makes them. LLVM compiles that loop for this processor when it is first needed, in about 10 ms,
so the package needs no compiler. (Numba could too, but takes half a second to import.)
"""

import ctypes
import functools
import os
import threading
from typing import Any

import numpy as np

from gdsbatch.runtime.lazy import lazy_module

llvm = lazy_module("llvmlite.binding")

# The columns of a table. A row names one of the `functions` given to `run`, and has six integer
# arguments, of which a function may ignore the last ones. It succeeds with a result from LEAST
# to MOST, and that is kept in RESULT.
FUNCTION, ARGUMENTS, LEAST, MOST, RESULT = 0, 1, 7, 8, 9
COLUMNS = 10

_ARGUMENTS = "\n".join(
    f"  %own{n} = extractvalue %Row %row, {n + 1}\n"
    f"  %base{n} = extractvalue %Function %function, {n + 1}\n"
    f"  %argument{n} = add i64 %own{n}, %base{n}"
    for n in range(6)
)
_SOURCE = f"""
%Row = type [{COLUMNS} x i64]
%Function = type [7 x i64]

; Make each row's call, until one fails. Returns the number that succeeded.
define i64 @run(%Row* %table, i64 %count, %Function* %functions) {{
start:
  br label %test
test:
  %n = phi i64 [0, %start], [%next, %call]
  %is_done = icmp eq i64 %n, %count
  br i1 %is_done, label %done, label %call
call:
  %row_at = getelementptr %Row, %Row* %table, i64 %n
  %row = load %Row, %Row* %row_at
  %which = extractvalue %Row %row, {FUNCTION}
  %function_at = getelementptr %Function, %Function* %functions, i64 %which
  %function = load %Function, %Function* %function_at
{_ARGUMENTS}
  %address = extractvalue %Function %function, 0
  %callee = inttoptr i64 %address to i32 (i64, i64, i64, i64, i64, i64)*
  %returned = call i32 %callee({", ".join(f"i64 %argument{n}" for n in range(6))})
  %result = sext i32 %returned to i64
  %result_at = getelementptr %Row, %Row* %table, i64 %n, i64 {RESULT}
  store i64 %result, i64* %result_at
  %least = extractvalue %Row %row, {LEAST}
  %most = extractvalue %Row %row, {MOST}
  %is_low = icmp slt i64 %result, %least
  %is_high = icmp sgt i64 %result, %most
  %has_failed = or i1 %is_low, %is_high
  %next = add i64 %n, 1
  br i1 %has_failed, label %done, label %test
done:
  ret i64 %n
}}

; Copy lines to `target`, one after another: for each of `frames` offsets in `starts`, the lines at
; `lines[2:]` from there. There are `lines[1]` of them, of `lines[0]` bytes each. They come from a
; `mapping` of the file, or if that is 0, from `pread`. Returns 1 if a read falls short.
define i32 @gather(i8* %target, i64* %starts, i64 %frames, i64* %lines, i64 %mapping, i32 %file) {{
start:
  %length = load i64, i64* %lines
  %count_at = getelementptr i64, i64* %lines, i64 1
  %count = load i64, i64* %count_at
  %offsets = getelementptr i64, i64* %lines, i64 2
  %total = mul i64 %frames, %count
  %is_mapped = icmp ne i64 %mapping, 0
  br label %line
line:
  %n = phi i64 [0, %start], [%next, %copied]
  %frame = udiv i64 %n, %count
  %rank = urem i64 %n, %count
  %start_at = getelementptr i64, i64* %starts, i64 %frame
  %within_at = getelementptr i64, i64* %offsets, i64 %rank
  %frame_start = load i64, i64* %start_at
  %within = load i64, i64* %within_at
  %offset = add i64 %frame_start, %within
  %done = mul i64 %n, %length
  %place = getelementptr i8, i8* %target, i64 %done
  br i1 %is_mapped, label %copy, label %read
copy:
  %address = add i64 %mapping, %offset
  %source = inttoptr i64 %address to i8*
  call i8* @memcpy(i8* %place, i8* %source, i64 %length)
  br label %copied
read:
  %got = call i64 @pread64(i32 %file, i8* %place, i64 %length, i64 %offset)
  %is_whole = icmp eq i64 %got, %length
  br i1 %is_whole, label %copied, label %short
copied:
  %next = add i64 %n, 1
  %has_more = icmp slt i64 %next, %total
  br i1 %has_more, label %line, label %ended
ended:
  ret i32 0
short:
  ret i32 1
}}
declare i8* @memcpy(i8*, i8*, i64)
declare i64 @pread64(i32, i8*, i64, i64)
"""
_compiling = threading.Lock()
# A forked child must not inherit the lock while it is held.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


class CallFailedError(Exception):
    """The call in row `row` returned `result`, and left `errno`."""

    def __init__(self, row: int, result: int, errno: int) -> None:
        super().__init__(f"a C call returned {result}")
        self.row, self.result, self.errno = row, result, errno


def run(table: np.ndarray, functions: np.ndarray) -> None:
    """Make the calls of a contiguous int64 table in order, up to the first that fails.

    A row of `functions` is a function's address and six numbers that are added to its arguments.
    So a table can be planned before the thread, file or buffer that it will use is known.
    """
    made = _loop()(table.ctypes.data, len(table), functions.ctypes.data)
    if made < len(table):
        raise CallFailedError(made, int(table[made, RESULT]), ctypes.get_errno())


def call_each(name: str, *columns: Any) -> list[int]:
    """Call a function of the C library for each row of these arguments, and return its results.

    A column is one integer, or a list of integers or of paths. A call that fails gives -1, and
    does not stop the others: repeat it through `os` to get its error.
    """
    count = max(len(column) for column in columns if isinstance(column, list))
    table, texts = np.zeros((count, COLUMNS), np.int64), []
    table[:, LEAST], table[:, MOST] = -1, 1 << 31
    for number, column in enumerate(columns, ARGUMENTS):
        if isinstance(column, list) and isinstance(column[0], os.PathLike):
            encoded = [os.fsencode(path) + b"\0" for path in column]
            texts.append(text := np.frombuffer(b"".join(encoded), np.uint8))
            column = text.ctypes.data + np.cumsum([0, *map(len, encoded[:-1])])
        table[:, number] = column
    run(table, np.array([function(address_in(None, name))]))
    return table[:, RESULT].tolist()


def row(function: int, *arguments: int, result: int = 0) -> tuple[int, ...]:
    """A row of a table, for a call that must give this result."""
    return (function, *arguments, *[0] * (6 - len(arguments)), result, result, 0)


def function(address: int, *added: int) -> tuple[int, ...]:
    """A row of `functions`."""
    return (address, *added, *[0] * (6 - len(added)))


@functools.cache
def address_in(library: str | None, name: str) -> int:
    """The address of a function in a shared library, or for None in the C library."""
    return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0


def is_loaded() -> bool:
    """Whether the loop has been compiled. A few calls are not worth doing that for."""
    return bool(_compile.cache_info().currsize)


@functools.cache
def gather_address() -> int:
    return _compiled().get_function_address("gather")


@functools.cache
def _loop() -> Any:
    words = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *words, use_errno=True)
    return signature(_compiled().get_function_address("run"))


def _compiled() -> Any:
    # Of two threads that compiled at once, one would be left with the addresses of freed code.
    with _compiling:
        return _compile()


@functools.cache
def _compile() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in ("memcpy", "pread64"):
        llvm.add_symbol(name, address_in(None, name))
    machine = llvm.Target.from_default_triple().create_target_machine(opt=1)
    code = llvm.create_mcjit_compiler(llvm.parse_assembly(_SOURCE), machine)
    code.finalize_object()
    return code
