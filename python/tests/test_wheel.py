"""What the installed wheel holds."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata

import pymsccl
import pytest

MSCCL = shutil.which(
    "msccl", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
)


def run(*command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_the_command_and_the_module_are_of_one_version():
    assert run(MSCCL, "--version").stdout == f"msccl {pymsccl.__version__}\n"
    assert metadata.version("pymsccl") == pymsccl.__version__


def test_the_command_keeps_its_exit_status():
    assert run(MSCCL, "run", "allreduce_ring", "--bytes=4K", "--backend=cpu").returncode == 0
    assert run(MSCCL, "check", "no_such_file").returncode == 2


def test_it_is_for_the_stable_abi_and_has_stubs():
    files = {str(file) for file in metadata.files("pymsccl")}
    assert {"pymsccl/_native.abi3.so", "pymsccl/_native.pyi", "pymsccl/py.typed"} <= files


def test_the_import_loads_neither_pytorch_nor_a_driver():
    script = """
import sys, pymsccl
pymsccl.load("allreduce_ring")
assert "torch" not in sys.modules
assert "libcuda" not in open("/proc/self/maps").read()
"""
    ended = run(sys.executable, "-c", script)
    assert ended.returncode == 0, ended.stderr


def test_the_module_defines_none_of_nccls_functions():
    assert not hasattr(ctypes.CDLL(pymsccl._native.__file__), "ncclAllReduce")


def test_exec_preloads_the_library_and_names_it_to_servers():
    script = """
import ctypes, json, os
ctypes.CDLL(None).mscclLoadAlgo
ctypes.CDLL("libnccl.so.2").mscclLoadAlgo
print(json.dumps(dict(os.environ)))
"""
    ended = run(MSCCL, "exec", "--", sys.executable, "-c", script, LD_PRELOAD="libm.so.6")
    assert ended.returncode == 0, ended.stderr
    seen, library = json.loads(ended.stdout), pymsccl.library_path()
    assert seen["LD_PRELOAD"] == f"{library}:libm.so.6"
    assert seen["VLLM_NCCL_SO_PATH"] == seen["SGLANG_NCCL_SO_PATH"] == library
    assert seen.get("CUDA_MODULE_LOADING") == os.environ.get("CUDA_MODULE_LOADING")


def test_exec_becomes_the_program():
    assert run(MSCCL, "exec", "sh", "-c", "exit 7").returncode == 7
    assert run(MSCCL, "exec", "--", "sh", "-c", "kill -PIPE $$").returncode == -13
    missing = run(MSCCL, "exec", "--", "no-such-program")
    assert missing.returncode == 127 and "cannot run `no-such-program`" in missing.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing.so", "no such file"), ("text.so", "not msccl's library"), ("a b.so", "at a space")],
)
def test_exec_refuses_a_library_that_the_loader_would_pass_over(tmp_path, name, cause):
    (tmp_path / "text.so").write_text("no library")
    (tmp_path / "a b.so").symlink_to(pymsccl.library_path())
    ended = run(MSCCL, "exec", "--library", tmp_path / name, "--", "echo", "ran")
    assert (ended.returncode, ended.stdout) == (2, "") and cause in ended.stderr


def test_the_extras_nvrtc_is_found_without_its_python_on_the_path():
    try:
        metadata.version("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        pytest.skip("the extra cu13 is not installed")
    report = json.loads(
        run(MSCCL, "doctor", "--json", PATH="/nowhere", CUDA_HOME="/nowhere").stdout
    )
    assert any(it["found"] and "NVRTC" in it["detail"] for it in report["findings"]), report
