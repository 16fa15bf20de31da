"""Take a training step through Inductor and Triton for an NVIDIA card that is not present.

Nothing executes: tensors are fake, and the card's properties are patched into torch. The patches
use torch's internals and last for the rest of the process. They need a CUDA build of torch.

Each stage sees the device that it can work with. Dynamo sees CUDA, so the model takes its GPU
branches. Autograd would start a driver thread, so it sees the CPU. Inductor sees CUDA again.
"""

import copy
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from slmkit.common.errors import UserError

CUDA = torch.device("cuda", 0)


class Card(NamedTuple):
    """A GPU, with the rates that a good kernel is assumed to reach on it."""

    capability: tuple[int, int]
    multiprocessor_count: int
    bytes_per_second: float
    matmul_flops_per_second: float
    attention_flops_per_second: float

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.capability >= (8, 0) else "float16"


CARDS = {
    "H100": Card((9, 0), 132, 2.7e12, 650e12, 350e12),
    "T4": Card((7, 5), 40, 0.25e12, 30e12, 10e12),
}


class Kernel(NamedTuple):
    kind: str  # matmul, attention or elementwise
    operators: str
    byte_count: int
    flops: float


class CompiledGraph(NamedTuple):
    """The forward pass or the backward pass."""

    kernels: list[Kernel]
    triton_sources: list[str]
    peak_bytes: int  # of activations and gradients, without the weights


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: None = None, dropout: float = 0.0, *_: Any, **__: Any
) -> Tensor:
    """Causal attention. torch's own function would ask the driver which kernel to use."""
    assert mask is None
    if torch.cuda.get_device_capability() >= (8, 0):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout, True)[0]
    efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient_attention(q, k, v, None, True, dropout, True)[0]


def install_card(card: Card) -> None:
    """Answer every question that the compiler would ask the driver."""
    if not torch.backends.cuda.is_built():
        raise UserError(f"torch {torch.__version__} has no CUDA support; install a CUDA build")
    torch._C._ensureCUDADeviceGuardSet()
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend

    major, minor = card.capability
    properties = SimpleNamespace(
        name="offline",
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessor_count,
        warp_size=32,
        regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048 if major >= 8 else 1024,
        max_threads_per_block=1024,
        shared_memory_per_block_optin=2**16,
        shared_memory_per_multiprocessor=2**16,
        L2_cache_size=2**22,
        total_memory=2**34,
    )
    answers = {
        "torch.cuda._lazy_init": None,
        "torch.cuda.current_device": 0,
        "torch.cuda.get_device_capability": card.capability,
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.is_bf16_supported": major >= 8,
        "torch.cuda.amp.common.amp_definitely_not_available": False,
        "torch._subclasses.fake_tensor.init_gpu_context": None,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        "torch.utils._triton.triton_hash_with_backend": "offline",
        "torch.utils._triton.triton_backend": make_backend(
            GPUTarget("cuda", 10 * major + minor, 32)
        ),
    }
    for name, answer in answers.items():
        patch(name, _build_constant_function(answer)).start()
    for interface in (CudaInterface, CudaInterface.Worker):
        for name in ("current_device", "get_device_properties"):
            setattr(interface, name, staticmethod(getattr(torch.cuda, name)))
    patch.object(CudaInterface, "raise_if_triton_unavailable", lambda *_: None).start()
    patch.object(F, "scaled_dot_product_attention", _attend).start()
    config.shape_padding = False  # it would time matmuls on the device
    config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    torch._functorch.config.force_non_lazy_backward_lowering = True


def _build_constant_function(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


def _retarget_graph(graph: Any, inputs: list[Tensor], device: torch.device) -> list[Tensor]:
    """Make `graph` create its tensors on `device`, and return its inputs on that device."""

    def retarget(argument: Any) -> Any:
        return device if isinstance(argument, torch.device) else argument

    for subgraph in graph.modules():
        if not isinstance(subgraph, torch.fx.GraphModule):
            continue
        for node in subgraph.graph.nodes:
            node.args = torch.fx.node.map_aggregate(node.args, retarget)
            node.kwargs = torch.fx.node.map_aggregate(node.kwargs, retarget)
            node.meta.pop("val", None)
        subgraph.recompile()
    with torch._guards.detect_fake_mode(inputs):  # type: ignore[union-attr]
        return [_create_like(tensor, device) for tensor in inputs]


def _create_like(tensor: Tensor, device: torch.device) -> Tensor:
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return empty.requires_grad_(tensor.requires_grad)


def _list_kernels(scheduler: Any) -> Iterator[Kernel]:
    for node in scheduler.nodes:
        origins = (origin for part in node.get_nodes() for origin in part.node.origins)
        targets = {getattr(origin.target, "_opname", "") for origin in origins}
        operators = " ".join(sorted(filter(None, targets)))
        library_call = getattr(node.node, "python_kernel_name", None) or ""
        byte_count = node.get_read_write_buffers_sizes()
        if "attention" in library_call:
            # q and k are (B, H, T, D). Each of the 2 forward and 5 backward matmuls takes
            # 2 * B * H * T * T * D FLOPs, of which the causal mask skips half.
            batch, heads, length, head_size = map(int, node.node.inputs[0].get_size())
            matmul_count = 5 if "backward" in library_call else 2
            flops = matmul_count * batch * heads * length**2 * head_size
            yield Kernel("attention", library_call, byte_count, flops)
        elif library_call.endswith("mm"):
            yield Kernel("matmul", library_call, byte_count, node.estimate_flops())
        else:
            yield Kernel("elementwise", operators, byte_count, 0)


def _generate_code(graph: Any, inputs: list[Tensor], is_backward: bool) -> CompiledGraph:
    """Inductor's stages, up to the one that would load the code."""
    from torch._inductor import compile_fx, memory
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    output_metadata = graph.graph.output_node().meta
    graph = copy.deepcopy(graph)
    graph.graph.output_node().meta.update(output_metadata)
    inputs = [tensor.detach() for tensor in _retarget_graph(graph, inputs, CUDA)]
    fake_mode: Any = torch._guards.detect_fake_mode(inputs)
    with V.set_fake_mode(fake_mode), torch._inductor.debug.DebugContext():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx.record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=False)
        lowering = GraphLowering(graph, inputs, fake_mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            code = lowering.codegen()[0].value
            scheduler = lowering.scheduler
            peak_bytes, _ = memory.prepare_planning_info(
                scheduler.nodes,
                scheduler.name_to_buf,
                scheduler.name_to_fused_node,
                set(lowering.graph_inputs),  # type: ignore[arg-type]
                set(lowering.get_output_names()),  # type: ignore[arg-type]
            )
            # The wrapper code holds each kernel's source between triple quotes.
            sources = [part for part in code.split("'''") if "@triton.jit" in part]
            return CompiledGraph(list(_list_kernels(scheduler)), sources, peak_bytes)


class _BothPassesCompiled(Exception):
    """Ends the compilation before anything is executed."""


def compile_step(
    module: nn.Module, build_arguments: Callable[[], tuple[Any, ...]], dtype: torch.dtype | None
) -> list[CompiledGraph]:
    """Compile `module`, which returns a loss, under autocast to `dtype` if that is given."""
    from torch._inductor.compile_fx import compile_fx

    graphs: list[CompiledGraph] = []

    def compile_pass(graph: Any, inputs: list[Tensor], **options: Any) -> Any:
        graphs.append(_generate_code(graph, inputs, options.get("is_backward", False)))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def compile_both_passes(graph: Any, inputs: list[Tensor]) -> Any:
        inputs = _retarget_graph(graph, inputs, torch.device("cpu"))
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            compile_fx(graph, inputs, inner_compile=compile_pass)
        raise _BothPassesCompiled

    with FakeTensorMode(allow_non_fake_inputs=True):
        for submodule in module.modules():
            for name, parameter in submodule.named_parameters(recurse=False):
                fake = nn.Parameter(_create_like(parameter, CUDA), parameter.requires_grad)
                setattr(submodule, name, fake)
            for name, buffer in submodule.named_buffers(recurse=False):
                setattr(submodule, name, _create_like(buffer, CUDA))
        with CUDA:
            arguments = build_arguments()
        compiled = torch.compile(module, backend=compile_both_passes, fullgraph=True, dynamic=False)
        try:
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                compiled(*arguments)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, _BothPassesCompiled):
                raise
    return graphs


def assemble_kernel(source: str) -> None:
    """Compile one Triton kernel to machine code, with the first block size that Inductor tries."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    definitions = vars(PyCodeCache.load(source)).values()
    (kernel,) = (value for value in definitions if isinstance(value, CachingAutotuner))
    kernel._precompile_config(kernel.configs[0])
