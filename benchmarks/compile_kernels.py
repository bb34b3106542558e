"""Compiles every kernel configuration for three GPUs, with none at hand, and checks the result."""

import itertools
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from otdist._backends import triton_edge_kernels, triton_kernels
from otdist._backends.edge_operations import DISTANCE_BLOCKS, PDHG_OPTIONS
from otdist._backends.triton_backend import TILES, get_kernel_options

# The most shared memory that one block may have, from the CUDA programming guide.
SHARED_KIB = {80: 163, 89: 99, 90: 227}
MAX_REGISTERS_PER_BLOCK = 65_536

DENSE_TYPES = dict.fromkeys(["left", "right"], ("*fp16", "*fp32", "*i32"))
DENSE_TYPES |= {"jitter_factors": ("*fp32",) * 2, "matrix": ("*fp16",) * 2, "indices": "*i32"}
DENSE_TYPES |= dict.fromkeys(["depth", "width", "tile_count", "split_count"], "i32")
DENSE_TYPES |= dict.fromkeys(["jitter_size", "inverse_epsilon"], "fp32")
EDGE_TYPES = {"x": "*fp32", "y": "*bf16", "rows": "*i64", "columns": "*i64"}
EDGE_TYPES |= dict.fromkeys(["x_strides", "y_strides"], ("i32", "i32"))
EDGE_TYPES |= dict.fromkeys(["sources", "targets", "counter"], "*i32")
EDGE_TYPES |= dict.fromkeys(["pair_count", "dim", "edge_count", "node_count"], "i32")
EDGE_TYPES |= dict.fromkeys(["start", "stop", "iteration_count"], "i32")


def list_configurations(capability):
    """Yield each kernel's name and options. Rare options are combined, to bound the time."""
    variants = [(2, "none"), (2, "tile"), (2, "entry"), (1, "entry")]
    for (name, step), (p, labels) in itertools.product(TILES, variants):
        options, is_rare = get_kernel_options(name, p, labels, step, capability // 10), p == 1
        if name == "screen":
            options |= {"LANES": 64 if is_rare else 8, "JITTER": is_rare}
        if name == "apply":
            options |= {"SLOPES": is_rare}
        yield name, options
    for pair_count, step in DISTANCE_BLOCKS:
        yield "compute_squared_distances", {"PAIRS": pair_count, "STEP": step}
    for is_entropic in (False, True):
        yield "run_pdhg", {"ENTROPIC": is_entropic, **PDHG_OPTIONS}


def build(name, options, capability):
    is_dense = hasattr(triton_kernels, name)
    kernel = getattr(triton_kernels if is_dense else triton_edge_kernels, name)
    known_types, default = (DENSE_TYPES, "*fp32") if is_dense else (EDGE_TYPES, "*fp64")
    constants = {key: value for key, value in options.items() if key.isupper()}
    types = {
        name: "constexpr" if name in constants else known_types.get(name, default)
        for name in kernel.arg_names
    }
    # A launch tells the compiler which pointers and sizes are multiples of 16.
    aligned = []
    for index, (argument, kind) in enumerate(types.items()):
        if isinstance(kind, tuple):
            aligned += [(index, inner) for inner, part in enumerate(kind) if part.startswith("*")]
        elif kind.startswith("*") or argument in ("depth", "width"):
            aligned.append((index,))
    source = ASTSource(kernel, types, constants, {k: [["tt.divisibility", 16]] for k in aligned})
    launch = {key: value for key, value in options.items() if key.islower()}
    return triton.compile(source, GPUTarget("cuda", capability, 32), launch)


def registers_and_spills(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK")]


def main():
    failures = 0
    jobs = [
        (capability, *job) for capability in SHARED_KIB for job in list_configurations(capability)
    ]
    for capability, name, options in jobs:
        compiled = build(name, options, capability)
        shared = compiled.metadata.shared / 1024
        instruction = "wgmma.mma_async" if capability == 90 else "mma.sync"
        registers, spilled = registers_and_spills(compiled)
        good = (
            shared <= SHARED_KIB[capability]
            and registers * 32 * compiled.metadata.num_warps <= MAX_REGISTERS_PER_BLOCK
            and (instruction in compiled.asm["ptx"] or not hasattr(triton_kernels, name))
        )
        failures += not good
        variant = {k: v for k, v in options.items() if k.isupper() and k not in ("ROWS", "COLUMNS")}
        print(
            f"{'ok' if good else 'FAILED'} sm_{capability} {name} {variant}: "
            f"{shared:.0f} KiB shared, {registers} registers, {spilled} bytes spilled",
            flush=True,
        )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
