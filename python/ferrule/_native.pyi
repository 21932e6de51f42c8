"""The extension module: the runtime and, on demand, the compiler. It knows nothing of torch.

`compile`, `Program.prepare` and the `run` methods release the GIL, and every object may be used by
several threads at once. A failed allocation raises MemoryError. An exception from a callback
passes through unchanged.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, final

class Error(RuntimeError):
    """The base of the errors below. Raised itself for a defect in Ferrule or its installation."""

class InvalidInput(Error):
    """Malformed graph text or options, or a tensor of the wrong type, device, dtype or rank."""

class Unsupported(Error):
    """The message has one line per cause: "operator<TAB>source<TAB>reason".

    Further tabs part the lines of a reason. A refusal that belongs to no operator has no tabs.
    """

class BadProgram(Error):
    """The bytes are damaged, of another version, or for an instruction set this CPU lacks."""

class Mismatch(Error):
    """The tensors break an assumption of this capture; another capture may fit. Nothing ran."""

class SizeMismatch(Mismatch):
    """A size differs or is out of its range, or a guard does not hold."""

class StrideMismatch(Mismatch):
    """Every size fits, but a stride does not."""

class Overlap(Error):
    """An input that the call writes shares memory with itself or another input. Nothing ran."""

class KernelError(Error):
    """A kernel reported a failure, such as an index out of range."""

def instruction_sets() -> list[str]:
    """Those of "avx512", "avx2" and "neon" that this CPU runs, best first. May be empty."""

def is_plain_call(own: dict[str, Any], args: tuple[Any, ...], rules: tuple[Any, ...], /) -> bool:
    """Applies `_compat_calls.PlainCallRules` to a module's attributes and a call's arguments."""

def extensions() -> list[str]:
    """Their extensions for narrow dot products that it runs, such as "avx512-vnni"."""

def device(api: str, index: int, /) -> list[str]:
    """The label and the limits of a device of "opencl" or "cuda"; -1 is the default one.

    The limits serve as the `isa` of `compile`. If there is no such device, the Error says why.
    """

def device_capsule(dtype: str, sizes: Sequence[int], strides: Sequence[int], /) -> object:
    """A DLPack capsule of unfilled memory on the default OpenCL device, as kDLExtDev."""

def transfer(direction: int, to: int, source: int, size: int, /) -> None:
    """Copies bytes to that device (0), from it once its work is done (1), or within it (2)."""

def device_memory(trim: bool, /) -> tuple[int, int]:
    """The bytes held on that device, and those of them that wait for reuse. `trim` frees those."""

def checksum(address: int, size: int, /) -> int:
    """XXH3's 64 bits, with no seed, of memory that the caller keeps alive. Releases the GIL."""

def requirements(data: bytes, /) -> tuple[list[str], list[str], list[tuple[str, int]]]:
    """What a result of `compile`, for any instruction set, needs from a Store.

    The weights that calls read, those that only `prepare` reads, and the key and size of each
    packing. A weight that nothing reads is in neither list, and need not be bound.
    """

def compiler_id() -> str:
    """Hexadecimal digits that identify the compiler's build. Does not load the compiler."""

def operators() -> list[str]:
    """The operator table's names, such as "aten.add.Tensor". Loads the compiler."""

def query_schemas(question: str, operands: tuple[str, ...], /) -> str:
    """Rows of fields, as src/compiler/schema_queries.h describes. Loads the compiler."""

def compile(
    graph: str,
    isa: str,
    *,
    threads: int = 1,
    dump_folder: str | None = None,
    progress: Callable[[int, int], object] | None = None,
    choices: str = "",
) -> bytes:
    """Compiles graph text to a checksummed program. Loads the compiler.

    The result depends only on `graph`, `isa`, `choices` and `compiler_id()`.
    `progress(done, total)` is called on this thread; an exception from it, or Ctrl-C, stops the
    compile.
    """

def offer(graph: str, isa: str, choices: str, /) -> str:
    """What else could be chosen. src/kernel/choices.h describes both texts. Loads the compiler."""

@final
class Host:
    """How to reach a tensor library. One serves each target. For torch:

    Host(
        allocator=lambda name: partial(torch.empty_strided, dtype=DTYPES[name], device="cpu"),
        export=lambda tensor: tensor.detach().resolve_conj().resolve_neg().__dlpack__(),
        is_lazy=torch.Tensor.is_neg,
        thread_library=".../torch/lib/libtorch_cpu.so",
    )
    """

    def __new__(
        cls,
        *,
        allocator: Callable[[str], Callable[..., Any] | tuple[Callable[..., Any], Any]],
        export: Callable[[Any], object],
        is_lazy: Callable[[Any], bool] | None = None,
        is_conjugate: Callable[[Any], bool] | None = None,
        thread_library: str | None = None,
        offset: Callable[[Any], Any] | None = None,
        gpu_allocator: Callable[[str], Callable[..., Any]] | None = None,
        stream: Callable[[], int] | None = None,
        gpu_results: bool = False,
        adopt: Callable[[object], Any] | None = None,
    ) -> Host:
        """
        allocator: given a dtype's name in graph text ("f32"), returns a function from sizes and
            strides to a new tensor, or a pair of such a function and a third argument for it.
            It is asked once per dtype.
        export: gives a tensor's DLPack capsule, versioned or not. Used for weights, for lazy
            tensors, and where the type's `__dlpack_c_exchange_api__` is absent or fails. That fast
            path accepts tensors that require grad. An exception becomes InvalidInput.
        is_lazy: whether a tensor's memory differs from its values. Such a tensor is read through
            `export`, and refused where the call writes to it.
        is_conjugate: the same, asked only of complex tensors.
        thread_library: a library that is already loaded. If it exports `torch_parallel_for`, calls
            run on that pool. Otherwise, and in a forked child, the runtime uses its own threads.
        offset: a tensor's offset into its storage, in elements. It tells a view of freed storage.
        gpu_allocator: as `allocator`, for the results of a call that has an input on a GPU, or of
            every call with `gpu_results`.
        stream: gives the CUDA stream for a call.
        adopt: makes a tensor of a DLPack capsule. With it, the runtime allocates on OpenCL.
        """

    @property
    def borrows_threads(self) -> bool:
        """Whether calls run on the pool of `thread_library`."""

@final
class Store:
    """What the programs of one model share: weights, their packed forms, and working memory.

    Give all specialisations of a model one Store, and they hold one copy of each packed weight.
    To change weights, make a new Store and new Programs.
    """

    def __new__(cls, host: Host, device: int = -1) -> Store:
        """`device` is the index of the GPU that its programs for GPUs run on."""

    def bind(self, name: str, tensor: Any, /) -> None:
        """Borrows the tensor's memory, uncopied, and keeps it alive. It must never change.

        Binding a name twice raises InvalidInput.
        """

    def release(self, name: str, /) -> None:
        """Drops the reference. The packings stay, so bind the name again only to the same values.

        Raises InvalidInput if it is not bound, or if the calls of a prepared Program read it.
        """

    def packing(self, key: str, /) -> tuple[int, int] | None:
        """The address and size of a packing, which lasts as long as the Store."""

    def __contains__(self, name: str, /) -> bool: ...
    @property
    def prepared_bytes(self) -> int:
        """The memory that the packed weights occupy."""

@final
class Program:
    """A loaded program and the Store it draws on."""

    def __new__(cls, data: bytes, store: Store) -> Program:
        """Checks and maps the result of `compile`. Raises BadProgram."""

    def prepare(self, threads: int, /) -> None:
        """Packs the weights that the Store has not packed yet. The first run does so if need be.

        Raises InvalidInput if a weight is not bound, or differs in dtype, sizes or strides from
        its `weight` statement. If the Store has all the packings, only the weights that calls
        read must be bound.
        """

    def accepts(self, inputs: Sequence[Any], /) -> bool:
        """Checks the inputs as `try_run` does, and runs nothing. False stands for a Mismatch."""

    def recoverable(self) -> list[str]:
        """The weights that calls do not read and that the packings hold in full, unchanged."""

    def recover(self, name: str, tensor: Any, /) -> None:
        """Fills a tensor of the weight's dtype and sizes, bit for bit, from the Store's packings.

        Raises InvalidInput if the weight is not recoverable, or not packed yet.
        """

    def run(self, inputs: Sequence[Any], threads: int, /) -> list[Any]:
        """Takes a tensor for each `input` statement and returns one for each `output`.

        An `update` writes to its input's memory; the caller bumps the tensor's version counter.
        Raises InvalidInput, Mismatch, Overlap or KernelError; the first three name the argument.
        """

    def try_run(self, inputs: Sequence[Any], threads: int, /) -> list[Any] | None:
        """Like `run`, but cheaply returns None where that raises Mismatch."""

    def profile(self, inputs: Sequence[Any], threads: int, /) -> list[tuple[str, float]]:
        """Runs once, like `run`, and returns the label and the seconds of each step."""

    def time_tasks(self, inputs: Sequence[Any], threads: int, /) -> list[float | None]:
        """Runs on one thread the tasks that it makes for that many. None ends each step's times."""

class ConstantMethod:
    """A method that gives `value`, even while an exception is pending."""

    def __new__(cls, value: object) -> ConstantMethod: ...
    def __call__(self) -> object: ...

class Shortcuts:
    """A kernel that remembers which program served which call, and then runs no Python."""

    def __new__(
        cls,
        make_kernel: Callable[[Shortcuts], Any],
        setting: Callable[[], object],
        singletons: tuple[type, ...],
    ) -> Shortcuts:
        """
        make_kernel: asked at the first call for the object that is called where no shortcut fits.
            If a shortcut raises, its `recover(error, args, kwargs)` gives the result.
        setting: gives a singleton that calls depend on besides their arguments.
        singletons: the types whose objects are equal only to themselves, and are never freed.
        """

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def learn(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        program: Program,
        carries: bool,
        sizes: Sequence[int],
        feeds: Sequence[int],
        results: Any,
        /,
    ) -> None:
        """For calls with these dtypes, sizes, strides and values. Does nothing if an argument is
        none of a tensor with `__dlpack_c_exchange_api__`, an int, a float, a str, a singleton or
        a list of those.

        carries: the numbers may vary, and become words as in `_device/numbers.py`.
        feeds: for each input, its place among the tensors, the words and `sizes`.
        results: None, the place of an output, `~` that of an input, or a tuple of those.
        """

@final
class Tensor:
    """Memory with a dtype and a layout, and a DLPack producer. It keeps the memory alive."""

    def __new__(cls, producer: Any, /) -> Tensor:
        """Consumes a DLPack capsule, or asks the producer for one. Raises BufferError."""

    @property
    def dtype(self) -> str:
        """As torch names it: "float32"."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""

    @property
    def address(self) -> int: ...
    @property
    def readonly(self) -> bool:
        """Also true if the producer gave a copy, since a write would not reach its original."""

    def tobytes(self) -> bytes:
        """The elements in row-major order."""

    def __dlpack__(
        self,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

def tensor_at(
    owner: object,
    address: int,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    readonly: bool = False,
) -> Tensor:
    """A view of memory that is valid as long as `owner` lives. Its extent is not checked."""

def copy(target: Tensor, source: Tensor, /) -> None:
    """Between tensors of one dtype and shape that do not overlap. Releases the GIL."""

@final
class Model:
    """An open `.ferrule` file; include/ferrule/runtime.h has the details."""

    def __new__(
        cls, path: str | PathLike[str], *, trust_weights: bool = False, describe: bool = False
    ) -> Model:
        """With `describe`, the file may be for any CPU, and the model has no runners."""

    @property
    def description(self) -> str:
        """JSON."""

    @property
    def instruction_set(self) -> str | None: ...
    def bind(self, name: str, tensor: Tensor, /) -> None:
        """Copies a missing weight, before the model has runners."""

@final
class Runner:
    """One copy of a Model's state."""

    def __new__(cls, model: Model, threads: int) -> Runner:
        """0 threads stands for the processors that this process may use."""

    def run(self, inputs: Sequence[Any], host: Host = ..., threads: int = 0, /) -> list[Tensor]:
        """Each input is a Tensor or one of the host's. It borrows `threads` of the host's pool."""

    def state(self, index: int, /) -> Tensor: ...
    def reset(self) -> None: ...
    def seed(self, seed: int, /) -> None: ...
