"""A slip in a kernel is named from its error and its text, and a right kernel gets no repairs."""

import mlx.core as mx
import pytest

from helpers.kernels import each_compiler  # noqa: F401
from support.attention_kernels import inputs
from tiny_llm_kit.course.paths import COURSE, REFERENCE
from tiny_llm_kit.grader.checks import CheckError
from tiny_llm_kit.grader.kernel_edits import kernel_edits
from tiny_llm_kit.grader.kernel_text import BARRIER
from tiny_llm_kit.grader.metal_slips import explain_kernel
from tiny_llm_kit.metal import KernelError, inspect
from tiny_llm_ref import metal_attention, metal_matmul
from tiny_llm_ref.quantize import quantize

SECOND = COURSE / "tests_refsol" / "second_solution" / "tiny_llm"
X = mx.arange(5 * 64).reshape(5, 64) / 100
LAUNCHES = {
    "silu": lambda: metal_matmul.silu(X.astype(mx.bfloat16)),
    "rms_norm": lambda: metal_matmul.rms_norm(X, X[0], 1e-6),
    "matvec": lambda: metal_matmul.matvec(X[:2], quantize(X)),
    "matmul": lambda: metal_matmul.matmul(X, quantize(X)),
    "decode_attention": lambda: metal_attention.decode_attention(*inputs(1, 9)),
    "flash_attention": lambda: metal_attention.flash_attention(*inputs(3, 20)),
}
VALUE, STORE = "float(x[i]);", "T(value / (1.0f + exp(-value)))"
FULL, FREE = f"{BARRIER}  // The tiles are full.", f"{BARRIER}  // Nobody"

# The kernel, its right text and the slip, then the id and some words of the explanation.
REFUSED = [
    ("silu", "thread_position_in_grid.x", "threadIdx.x", "cuda_name", "thread_position_in_thr"),
    ("silu", "exp(-value)", "expf(-value)", "c_name", "Metal has exp,"),
    ("silu", "exp(-value)", "std::exp(-value)", "library_prefix", "write `exp`"),
    ("silu", "thread_position_in_grid", "gl_GlobalInvocationID", "glsl_name", "in_grid"),
    ("silu", "exp(-value)", "2.71828f ** -value", "python_syntax", "pow(a, b)"),
    ("silu", "if (i < size) {", "if i < size {", "python_syntax", "parentheses"),
    ("silu", "exp(-value)", "exp(-valeu)", "misspelt_name", "`value`"),
    ("silu", "i < size", "i < sizee", "misspelt_name", "`size`"),
    ("silu", "position_in_grid", "pos_in_grid", "misspelt_name", "`thread_position_in_grid`"),
    ("silu", VALUE, "float(x[i])", "missing_semicolon", "Line 13"),
    ("silu", f"{STORE};", STORE, "missing_semicolon", "Line 14"),
    ("silu", "in_grid.x;", "in_grid.x", "missing_semicolon", "Line 11"),
    ("silu", "in_grid.x", "in_grid", "position_axis", "in_grid.x"),
    ("silu", "const float value", "value", "missing_type", "float value"),
    ("silu", "const float value", "const double value", "double", "`float`"),
    ("silu", STORE, "value / (1.0f + exp(-value))", "bfloat_cast", "T(value)"),
    ("silu", VALUE, "float(x[min(thread_position_in_grid.x, size)]);", "mixed_types", "int(a)"),
    ("silu", VALUE, "0; const T* p = x;", "address_space", "const device T*"),
    ("silu", VALUE, "0; device T* p = x;", "const_pointer", "const device T*"),
    ("silu", VALUE, "0; value = x[i];", "const", "`value`"),
    ("silu", VALUE, "0; float all[size];", "array_size", "constexpr"),
    ("silu", VALUE, "0; int thread = 1;", "reserved_word", "`thread`"),
    ("rms_norm", "value * value", "value ^ 2", "caret", "a * a"),
    ("rms_norm", "simdgroup;", "simdgroup.x;", "position_axis", "one number"),
    ("rms_norm", "T(float(x[start + i])", "T(value", "out_of_scope", "`value`"),
    ("rms_norm", "value = float(x[start + i])", "value = x[0][i]", "flat_index", "row * width"),
    ("rms_norm", "simd_sum(squares)", "__shfl_xor_sync(~0u, squares, 1)", "cuda_name", "e_xor("),
    ("matvec", "K / group_size;", "K // group_size;", "floor_division", "Write `/`"),
    ("matmul", FULL, "__syncthreads();", "cuda_name", "threadgroup_barrier"),
    ("matmul", FULL, "threadgroup_barrier();", "barrier_flags", "mem_flags"),
    ("matmul", FULL, "threadgroup_barrier(mem_threadgroup);", "barrier_flags", "mem_flags::"),
    ("matmul", "threadgroup float x_tile", "__shared__ float x_tile", "cuda_name", "threadgroup"),
    ("flash_attention", "rsqrt(float(D))", "rsqrt(D)", "needs_float", "rsqrt(float("),
    ("flash_attention", "const int h =", "const int k = 0, h =", "shadowed_input", "`k`"),
]
FAULTS = [
    ("silu", "i < size", "i <= size", "guard_off_by_one", "`i < size`"),
    ("silu", "if (i < size) {", "if (i > size) return;\n{", "guard_off_by_one", "`i >= size`"),
    ("silu", "if (i < size) {", "{", "missing_guard", "`size`"),
    ("rms_norm", "squares = 0.0f;", "squares;", "unset_accumulator", "`= 0`"),
    ("matvec", " && first + i < N", "", "missing_guard", "`N`"),
    ("matmul", FULL, "", "missing_barrier", "between line"),
    ("matmul", FREE, "//", "missing_barrier", "end of the loop"),
    ("matmul", FULL, "threadgroup_barrier(mem_flags::mem_none);", "weak_barrier", BARRIER),
    ("decode_attention", BARRIER, f"if (lane == 0) {BARRIER}", "conditional_barrier", "lane == 0"),
    (
        "flash_attention",
        "float query[",
        "if (x >= L) return;\nfloat query[",
        "early_return",
        "x >= L",
    ),
]
# One of the first three repairs must give the right values again.
REPAIRS = [
    ("silu", "i < size", "i <= size"),
    ("silu", "i < size", "i < size - 1"),
    ("silu", "exp(-value)", "exp(value)"),
    ("flash_attention", "part += simd_shuffle_xor(part, 1)", "part = simd_shuffle_xor(part, 1)"),
    ("rms_norm", "squares += value", "squares = value"),
    ("rms_norm", "simd_sum(squares)", "squares"),
    ("rms_norm", "squares = 0.0f;", "squares;"),
    ("matvec", "simd_sum(sums[i])", "sums[i]"),
    ("matmul", FULL, ""),
    ("matmul", FREE, "//"),
    ("matmul", "sums[i] += x_tile", "sums[i] = x_tile"),
    ("decode_attention", BARRIER, ""),
    ("decode_attention", "simd_sum(part)", "part"),
]


def right(kernel):
    return (REFERENCE / f"{kernel}.metal").read_text()


def slipped(kernel, old, new):
    assert right(kernel).count(old) == 1
    return right(kernel).replace(old, new)


def run(kernel, source):
    """Return the result, or the `KernelError`."""
    with pytest.MonkeyPatch.context() as patch:
        for launcher in (metal_matmul, metal_attention):
            patch.setattr(launcher, "kernel_source", lambda *_: f'#line 1 "mine.metal"\n{source}')
        try:
            with inspect():
                return LAUNCHES[kernel]()
        except KernelError as error:
            return error


def assert_named(kernel, old, new, slip, words):
    source = slipped(kernel, old, new)
    error = run(kernel, source)
    found = explain_kernel(error, source)
    assert [name for name, _ in found] == [f"metal.{slip}"], error
    assert words in found[0][1]


@pytest.mark.usefixtures("each_compiler")
@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[2])
def test_what_does_not_compile_is_named(case):
    assert_named(*case)


@pytest.mark.maintainer
@pytest.mark.usefixtures("each_compiler")
def test_a_wrong_address_space_is_named_where_there_is_clang():
    slip = "0; threadgroup const T* p = x;"
    assert_named("silu", VALUE, slip, "address_space", "`threadgroup` one")


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case[3])
def test_a_faults_cause_is_named(case):
    assert_named(*case)


def test_several_habits_are_each_named():
    source = slipped("silu", "exp(-value)", "expf(-value)").replace(
        "thread_position_in_grid", "blockIdx"
    )
    found = explain_kernel(run("silu", source), source)
    assert [name for name, _ in found] == ["metal.cuda_name", "metal.c_name"]


def test_apples_diagnostics_are_read_from_their_first_error():
    source = slipped("silu", "exp(-value)", "exp(-valeu)")
    said = "mine.metal:11:1: warning: unused variable 'j'\n"
    said += "mine.metal:14:37: error: use of undeclared identifier 'valeu'\n"
    error = KernelError.at("mine.metal", 14, "does not compile. Apple's compiler says:", said)
    assert [name for name, _ in explain_kernel(error, source)] == ["metal.misspelt_name"]


@pytest.mark.parametrize(
    "case",
    [
        ("silu", "exp(-value)", "logistic(-value)"),
        ("rms_norm", "float(weight[i])", "float(weight[start + i])"),
        ("matvec", "out[m * N + first + i]", "out[m * K + first + i]"),
    ],
)
def test_nothing_is_named_where_the_facts_do_not_settle_it(case):
    source = slipped(*case)
    error = run(case[0], source)
    assert isinstance(error, KernelError)
    assert explain_kernel(error, source) == []


def test_what_compiles_and_cannot_be_meant_is_named():
    source = slipped("matvec", "x[m * K + k + j]", "x[m, k + j]")
    assert [name for name, _ in explain_kernel(CheckError(), source)] == ["metal.comma_index"]


@pytest.mark.parametrize("case", REPAIRS, ids=lambda case: f"{case[0]}: {case[2]}")
def test_a_likely_repair_comes_first(case):
    kernel, source = case[0], slipped(*case)
    want, got = run(kernel, right(kernel)), run(kernel, source)
    edits = list(kernel_edits(source, got.line if isinstance(got, KernelError) else None))[:3]
    assert all(edited.split("\n")[line - 1] == text for line, text, edited in edits)
    results = (run(kernel, edited) for _, _, edited in edits)
    assert any(isinstance(r, mx.array) and mx.allclose(r, want, atol=1e-5) for r in results), edits


@pytest.mark.parametrize("folder", [REFERENCE, SECOND], ids=["reference", "second"])
def test_a_right_kernel_gets_no_blame_and_no_repairs(folder):
    for path in folder.glob("*.metal"):
        source = path.read_text()
        refusal = KernelError.at(path.name, 1, "does not compile: for some other reason")
        assert explain_kernel(CheckError(), source) == explain_kernel(refusal, source) == []
        assert [edit[:2] for edit in kernel_edits(source, None)] == [], path.name


def test_half_a_kernel_breaks_nothing():
    source = right("flash_attention")
    for end in range(0, len(source), 97):
        for part in (source[:end], source[end:]):
            line = part.count("\n") // 2 + 1
            for said in ("does not compile: expected ';'", "divergent barrier: ", "endless loop"):
                explain_kernel(KernelError.at("mine.metal", line, said), part)
            list(kernel_edits(part, line))
            list(kernel_edits(part, None))
