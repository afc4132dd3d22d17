"""The plain route: vramscope.h from C and C++, PyTorch's stock wrapper, and native frames."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import vramscope
from running import JOBS, MIB, VARIABLE, Job, environment, own_line

pytestmark = pytest.mark.xdist_group("plain")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
HOST = {"VRAMSCOPE_CONF": "driver:host"}


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    locate = [sys.executable, "-m", "vramscope", "locate"]
    flags = [*output_of(*locate, "cflags").split(), *output_of(*locate, "libs").split()]

    def build(source, *compiler):
        target = tmp_path_factory.mktemp("built") / "program"
        output_of(*compiler, *STRICT, JOBS / source, "-o", target, *flags, "-ldl", "-pthread")
        return target

    return build


@pytest.fixture(scope="module")
def c_program(build):
    return build("c_api.c", "cc", "-std=gnu99", "-g")


@pytest.fixture(scope="module")
def shim(build):
    return build("c_api_shim.c", "cc", "-shared", "-fPIC")


@pytest.fixture
def program(c_program, tmp_path):
    def run(scenario, on="gpu", card=None, env=None, built=c_program):
        variables = environment(on, card) | (env or {})
        done = subprocess.run(
            [built, scenario],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == 0, done.stderr
        return Job(done.returncode, done.stdout, done.stderr, tmp_path)

    return run


def test_the_header_and_the_library_have_the_same_functions():
    header = Path(vramscope.include_dir(), "vramscope.h").read_text()
    declared = re.findall(r"^\w[^(\n]* (vramscope_\w+)\(", header, re.MULTILINE)
    exported = output_of("nm", "--dynamic", "--defined-only", vramscope.library_path())
    assert sorted(declared) == sorted(re.findall(r"vramscope_(?!private)\w+", exported))
    assert len(declared) >= 12, "a public function is never removed"


@pytest.mark.gpu
def test_a_c_program_finds_its_leak(program):
    job = program("leak")
    [device], leak = job.report["devices"], job.report["findings"][0]
    assert (job.report["verdict"], leak["bytes_per_step"]) == ("leak", MIB)
    assert (device["name"], device["steps"], device["epochs"]) == ("cuda:0", 100, 2)
    assert [frame["function"] for frame in leak["stack"]] == ["keep_result", "loop", "leak", "main"]
    assert own_line(leak).endswith("/* leaked */")
    assert own_line({"stack": leak["stack"][1:]}).endswith("/* leaked, one frame up */")
    assert job.report["process"]["program"] == "program"
    assert job.stderr.count("\n  report ") == 2, "one on request, and one at exit"


def test_cpp_without_debug_information_or_step_marks(program, build):
    built = build("c_api.c", "c++", "-std=c++11", "-O1", "-fno-inline", "-xc++")
    report = program("unmarked", on="host", env=HOST, built=built).report
    assert (report["verdict"], report["devices"][0]["steps"]) == ("leak", 100)
    assert report["findings"][0]["stack"][0] == {
        "file": str(built),
        "line": 0,
        "function": "keep_result",
        "library": False,
    }


@pytest.mark.gpu
def test_blocks_hold_values_and_are_reused_on_their_stream(program):
    assert program("values").stdout == f"{vramscope.__version__}\n"


@pytest.mark.gpu
def test_a_c_program_is_told_that_the_card_is_full(program):
    job = program("full")
    assert job.stdout.startswith("CUDA out of memory. Tried to allocate 1024.00 GiB")
    assert job.stderr.count("vramscope_malloc: CUDA out of memory.") == 1
    assert (job.report["verdict"], job.report["devices"][0]["error_count"]) == ("capacity", 3)


@pytest.mark.gpu
def test_misuse_is_refused(program):
    job = program("misuse")
    assert job.stderr.count("is not the start of a live allocation") == 1
    assert len(list(job.folder.glob("chosen/*/*/report.json"))) == 1


@pytest.mark.parametrize(
    ("scenario", "gpus"),
    [
        pytest.param("capture", 1, marks=pytest.mark.gpu),
        pytest.param("streams", 1, marks=pytest.mark.standin),
        pytest.param("default_stream_of_another_device", 2, marks=pytest.mark.standin),
        pytest.param("stream_of_another_device", 2, marks=pytest.mark.standin),
        pytest.param("emptying", 2, marks=pytest.mark.standin),
    ],
)
def test_the_program_s_own_checks_pass(program, scenario, gpus):
    assert program(scenario, card={"gpus": gpus}).report["verdict"] == "healthy"


def test_a_library_that_is_loaded_late_has_names(program, shim):
    job = program("plug_in", on="host", env=HOST | {"SHIM": str(shim)})
    stack = job.report["devices"][0]["errors"][0]["stack"]
    assert [frame["function"] for frame in stack] == ["shim_malloc", "plug_in", "main"]


@pytest.mark.gpu
def test_the_toolkit_s_stub_is_not_taken_for_the_driver(program, shim, tmp_path):
    (tmp_path / "libcuda.so").symlink_to(shim)
    folders = [str(tmp_path), environment("gpu").get("LD_LIBRARY_PATH", "")]
    assert program("once", env={"LD_LIBRARY_PATH": ":".join(folders)}).stdout == "0 \n"


def test_threads_and_forks(program):
    job = program("threads_and_forks", on="host", env=HOST)
    assert len(job.reports) == 6, "the parent, and the five children that allocated"


@pytest.mark.parametrize(
    ("env", "printed"),
    [
        ({}, r"4 no GPU can be used: .* set driver:host"),
        ({VARIABLE: "driver:host,expandable_segments:True"}, "0 \n"),
        (HOST | {VARIABLE: "backend:cudaMallocAsync"}, "0 \n"),
        ({"PYTORCH_ALLOC_CONF": "drive:host"}, "2 in PYTORCH_ALLOC_CONF, `drive` is not a setting"),
        (HOST | {VARIABLE: "report_dir:/dev/null/x"}, "4 the report was not written to /dev/null"),
    ],
)
def test_settings_come_from_the_variables(program, env, printed):
    assert re.match(printed, program("once", on="host", env=env).stdout)


def test_python_without_pytorch_gets_python_frames(run):
    source = f"""
    import ctypes, sys
    library = ctypes.CDLL({vramscope.library_path()!r})
    for _ in range(20):
        library.vramscope_malloc(ctypes.c_size_t(4096), 0, None)
        library.vramscope_step()
    import threading
    print("torch" in sys.modules, threading.enumerate() == [threading.current_thread()])
    """
    job = run(source, settings=None, env=HOST)
    assert (job.stdout, job.report["verdict"]) == ("False True\n", "leak")
    assert own_line(job.report["findings"][0]).startswith("library.vramscope_malloc(")


@pytest.fixture(scope="module")
def wrapped(run, shim):
    """The scenarios check themselves, and leave reports."""
    script = JOBS / "pluggable.py"
    return run(script, "cuda", vramscope.library_path(), shim, on="gpu", settings=None)


def report_of(job, scenario):
    [report] = [at for at in job.reports if at["process"]["pid"] == job.printed[scenario]]
    return report


def native(finding):
    return [frame for frame in finding["stack"] if not frame["file"].endswith((".py", ">"))]


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", ["leak_by_path", "leak_by_helper", "first_from_a_side_thread"])
def test_the_stock_wrapper_gets_a_whole_diagnosis(wrapped, scenario):
    report = report_of(wrapped, scenario)
    leak = report["findings"][0]
    assert (report["verdict"], leak["bytes_per_step"], report["notes"]) == ("leak", MIB, [])
    assert report["devices"][0]["phases"] == [{"name": "train", "steps": 30}]
    assert own_line(leak).startswith("return torch.empty(")
    assert "kept" in leak["holder"]["path"]
    assert bool(native(leak)) == (scenario == "leak_by_helper")
    gradients = [found for found in report["findings"] if found["purpose"] == "gradients"]
    assert gradients
    assert all(own_line(found).endswith(".backward()") for found in gradients)
    assert (wrapped.folder / "plain").is_dir()


@pytest.mark.gpu
def test_the_stock_wrapper_s_errors_are_in_the_report(wrapped):
    assert report_of(wrapped, "full")["devices"][0]["error_count"] == 3


@pytest.mark.standin
def test_a_wrapper_that_drops_record_stream_is_announced(wrapped):
    assert "each free waits" in report_of(wrapped, "record_stream_by_shim")["notes"][0]
    assert report_of(wrapped, "record_stream_promised")["notes"] == []


@pytest.mark.gpu
@pytest.mark.parametrize(("scenario", "mib"), [("mem_pool", 64), ("mem_pool_in_a_graph", 32)])
def test_a_mem_pool_takes_its_segments_from_vramscope(wrapped, scenario, mib):
    assert mib * MIB <= report_of(wrapped, scenario)["devices"][0]["peak_allocated"] < 2 * mib * MIB


@pytest.mark.gpu
def test_the_two_routes_together(run):
    source = """
    import ctypes, pytest, torch, vramscope
    with pytest.raises(vramscope.Error, match="already PyTorch's allocator"):
        vramscope.pluggable_allocator()
    kept = torch.empty(512, dtype=torch.uint8, device="cuda")
    library = ctypes.CDLL(vramscope.library_path())
    library.vramscope_malloc.restype = ctypes.c_void_p
    assert library.vramscope_malloc(ctypes.c_size_t(1 << 40), 0, None) is None
    assert library.vramscope_malloc(ctypes.c_size_t(512), 0, None) == kept.data_ptr() + 512
    library.vramscope_free(ctypes.c_void_p(kept.data_ptr()), None, 0, None)
    print(torch.cuda.memory_allocated())

    wrapper = torch.cuda.memory.CUDAPluggableAllocator(
        vramscope.library_path(), "vramscope_malloc", "vramscope_free"
    )
    try:
        with torch.cuda.use_mem_pool(torch.cuda.MemPool(wrapper.allocator())):
            torch.empty(8, device="cuda")
    except RuntimeError:
        print("refused")
    """
    assert run(source, on="gpu").stdout == "1024\nrefused\n"


@pytest.mark.parametrize("on", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_native_stacks_add_frames_and_change_no_step(run, on):
    source = """
    import multiprocessing, torch, vramscope
    from forking import DEVICE, block
    def work():
        model, kept = torch.nn.Linear(512, 512).to(DEVICE), []
        for _ in range(2):
            for _ in range(15):
                model(torch.ones(512, 512, device=DEVICE)).relu().sum().backward()
                kept.append(block(1))
            with torch.no_grad():
                for _ in range(12):
                    model(torch.ones(8, 512, device=DEVICE))
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start(), child.join()
    vramscope.install(native_stacks=False)
    work()
    print(child.pid)
    """
    device = "cuda" if on == "gpu" else "cpu"
    job = run(source, device, on=on, settings="native_stacks:True")
    without, with_frames = sorted(job.reports, key=lambda at: at["process"]["pid"] == job.printed)
    for report in (with_frames, without):
        assert report["devices"][0]["phases"] == [
            {"name": "train", "steps": 30},
            {"name": "eval", "steps": 24},
        ]
        assert (report["verdict"], report["findings"][0]["blocks"]) == ("leak", 30)
        assert own_line(report["findings"][0]).startswith("return torch.empty(")
    assert not any(map(native, without["findings"]))
    frames = [frame for finding in with_frames["findings"] for frame in native(finding)]
    names = {frame["function"] for frame in frames}
    assert {"at::detail::empty_generic", "torch::autograd::Engine::evaluate_function"} <= names
    assert all(frame["library"] for frame in frames)
    files = {Path(frame["file"]).name for frame in frames}
    assert not [name for name in names if "vramscope" in name]
    assert not [name for name in files if re.match(r"_native|cuda-|host-|libpython|python", name)]
