"""The installed library, as a program outside the tree meets it after the prefix has moved."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.unsanitized

ROOT = Path(__file__).parents[2]
HEADERS = sorted(ROOT.glob("*/include/chunkpoint/*.h"))
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
COMPILERS = {"c": ["gcc", "-std=c99"], "cpp": ["g++", "-std=c++11"]}

# Both C and C++. It defines names that the library uses internally, which must not clash.
PROGRAM = r"""
#include <chunkpoint/chunkpoint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif
int mem_alloc = 1, map_get = 2;
#ifdef __cplusplus
}
#endif

int main(void)
{
    float saved[2] = {1.5f, -2.25f}, loaded[2] = {0, 0};
    int64_t shape[1] = {2};
    ckpt_store *store = NULL;
    ckpt_run *run = NULL;
    ckpt_checkpoint *checkpoint = NULL;
    ckpt_piece piece = CKPT_PIECE_INIT;
    piece.name = "weight";
    piece.dtype = CKPT_F32;
    piece.ndim = 1;
    piece.shape = shape;
    piece.data = saved;
    int failed = ckpt_store_open(&store, "store", NULL) ||
                 ckpt_run_open(&run, store, "demo", NULL) ||
                 ckpt_run_save(run, 7, &piece, 1, NULL) ||
                 ckpt_checkpoint_open(&checkpoint, store, "demo@7");
    piece.data = loaded;
    if (failed || ckpt_checkpoint_load(checkpoint, &piece, 1))
        puts(ckpt_error_message());
    printf("%s %g %g\n", ckpt_version(), loaded[0], loaded[1]);
    ckpt_checkpoint_close(checkpoint);
    ckpt_run_close(run);
    ckpt_store_close(store);
    return 0;
}
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libdir(prefix):
    return next(prefix.rglob("libchunkpoint.a")).parent


def pkg_config(libdir, *options):
    env = os.environ | {"PKG_CONFIG_PATH": str(libdir / "pkgconfig")}
    return shlex.split(run("pkg-config", *options, "chunkpoint", env=env))


def check_program(program, libdir, linkage, **env):
    [version] = pkg_config(libdir, "--modversion")
    assert run(program, cwd=program.parent, env=os.environ | env) == f"{version} 1.5 -2.25\n"
    needed = re.findall(r"NEEDED.*\[(libchunkpoint.*)\]", run("readelf", "-d", program))
    assert needed == (["libchunkpoint.so.0"] if linkage == "shared" else [])


@pytest.mark.parametrize("linkage", ["shared", "static"])
@pytest.mark.parametrize("language", COMPILERS)
def test_a_program_builds_with_the_cmake_package(prefix, libdir, tmp_path, language, linkage):
    static = linkage == "static"
    (tmp_path / f"main.{language}").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(outside {"C" if language == "c" else "CXX"})
        find_package(chunkpoint 0.1 REQUIRED {"COMPONENTS static" if static else ""})
        add_executable(main main.{language})
        target_link_libraries(main chunkpoint::{"static" if static else "chunkpoint"})
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "out", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "out")
    check_program(tmp_path / "out/main", libdir, linkage)


@pytest.mark.parametrize("linkage", ["shared", "static"])
@pytest.mark.parametrize("language", COMPILERS)
def test_a_program_builds_with_pkg_config(libdir, tmp_path, language, linkage):
    source = tmp_path / f"main.{language}"
    source.write_text(PROGRAM)
    flags = pkg_config(libdir, "--cflags", "--libs", *["--static"] * (linkage == "static"))
    if linkage == "static":
        flags[flags.index("-lchunkpoint")] = "-l:libchunkpoint.a"
    run(*COMPILERS[language], *STRICT, source, "-o", tmp_path / "main", *flags)
    check_program(tmp_path / "main", libdir, linkage, LD_LIBRARY_PATH=str(libdir))


@pytest.mark.parametrize("standard", ["c99", "c17", "c++11", "c++20"])
def test_each_header_compiles_alone_and_its_initialisers_work(prefix, standard):
    assert HEADERS
    language = "c++" if "++" in standard else "c"
    compiler = ["gcc", "-x", language, f"-std={standard}", *STRICT, "-fsyntax-only"]
    for header in HEADERS:
        macros = re.findall(r"#define (\w+) +CKPT_STRUCT_INIT\((\w+)\)", header.read_text())
        uses = "".join(f"{{ {type} value = {macro}; (void)value; }}" for macro, type in macros)
        source = f"#include <chunkpoint/{header.name}>\nint main(void) {{ {uses} return 0; }}\n"
        run(*compiler, "-I", prefix / "include", "-", input=source)


@pytest.mark.parametrize(
    ("library", "table"), [("libchunkpoint.so", "-D"), ("libchunkpoint.a", "-g")]
)
def test_exactly_the_public_functions_are_exported(libdir, library, table):
    text = "".join(header.read_text() for header in HEADERS)
    declared = set(re.findall(r"^CKPT_API [^(]*?(ckpt_\w+)\(", text, re.MULTILINE))
    listing = run("nm", table, "--defined-only", libdir / library)
    assert "ckpt_store_open" in declared
    assert set(re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE)) == declared


def test_the_man_page_is_installed(prefix):
    page = prefix / "share/man/man1/chunkpoint.1"
    assert page.read_text() == run(prefix / "bin/chunkpoint", "man")


def test_the_installed_command_runs(prefix, libdir):
    [version] = pkg_config(libdir, "--modversion")
    assert version in run(prefix / "bin/chunkpoint", "--version")


def test_add_subdirectory_adds_the_library_alone_and_leaves_the_parent_as_it_was(tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(outside VERSION 1 LANGUAGES C)
        if(EMBED)
          add_subdirectory("{ROOT}" chunkpoint)
          add_executable(main main.c)
          target_link_libraries(main chunkpoint::chunkpoint)
        endif()
    """)
    out = tmp_path / "out"

    def settings(embed):
        run("cmake", "-S", tmp_path, "-B", out, "-GNinja", f"-DEMBED={embed}")
        lines = (out / "CMakeCache.txt").read_text().splitlines()
        return {line for line in lines if re.match(r"(CMAKE|BUILD)_\w+:(?!INTERNAL)", line)}

    assert settings("OFF") == settings("ON")
    assert not (out / "compile_commands.json").exists()
    commands = run("ninja", "-C", out, "-t", "commands").splitlines()
    folders = set(re.findall(rf" -c {re.escape(str(ROOT))}/(\w+)/", "\n".join(commands)))
    assert folders == {"backends", "base", "catalog", "engine"}
    [own] = [command for command in commands if command.endswith("/main.c")]
    assert not re.search(r" -(W|D|std)", own)
    run("ninja", "-C", out, "CMakeFiles/main.dir/main.c.o")
    run("cmake", "--install", out, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


def test_each_library_older_than_the_manual_says_is_refused_by_name(tmp_path):
    manual = (ROOT / "docs/install.md").read_text()
    least = dict(re.findall(r"^\| .* \| `(\w+)` \| ([\d.]+) \|", manual, re.MULTILINE))
    assert len(least) == 7
    for module in least:
        (tmp_path / f"{module}.pc").write_text(f"Name: {module}\nDescription: old\nVersion: 0.7\n")
    configure = ["cmake", "-S", ROOT, "-B", tmp_path / "out", "-GNinja", "-DCHUNKPOINT_GPU=OFF"]
    env = os.environ | {"PKG_CONFIG_PATH": str(tmp_path)}
    done = subprocess.run(configure, env=env, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert dict(re.findall(r"(\w+) (\S+) or later, and found 0\.7\n", done.stderr)) == least
    run(*configure)  # once they have been replaced
