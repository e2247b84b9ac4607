"""Work that is called from C++, by the programs that tools/bench.mk builds. typed.lua is its twin."""

from subprocess import check_output


def add(build: str) -> float:
    return float(check_output(f"{build}/bench/torch_add"))
