"""The codec's NEON kernels, under an emulator."""

import shutil
import subprocess

import pytest

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason="no tools for Arm")
def test_neon_is_chosen_on_arm_and_follows_the_format(tmp_path, pytestconfig):
    sources = ["tests/arm/kernels.c"]
    sources += [f"engine/chunk/tier{each}.c" for each in ("", "_avx2", "_avx512", "_neon")]
    flags = ["-O2", "-static", "-Wall", "-Wextra", "-Werror", "-I.", "-o", tmp_path / "kernels"]
    subprocess.run([COMPILER, *flags, *sources], cwd=pytestconfig.rootpath, check=True)
    output = subprocess.check_output([EMULATOR, tmp_path / "kernels"], text=True)
    assert output == "neon: 0 mistakes\nportable: 0 mistakes\n"
