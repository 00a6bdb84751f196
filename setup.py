"""Builds the native kernels. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "worker.ops.native._kernels",
    sources=sorted(glob("worker/ops/native/*.c")),
    depends=sorted(glob("worker/ops/native/*.h")),
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-fvisibility=hidden",
        "-fno-math-errno",
        "-ffp-contract=off",  # A compiler that fused at will could round one tile size differently from another.
        "-Wno-psabi",  # It warns of vectors as arguments, in functions that are always inlined.
    ],
    libraries=["m", "pthread"],
    optional=True,  # Without a compiler, Paddock runs on Paddle's own ops.
)

setup(ext_modules=[kernels])
