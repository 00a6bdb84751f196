"""Swaps the driver's functions in cuda-bindings for doubles. Its structures, enums and type checks stay real."""

from tests.doubles.cuda_driver import install

install()
