"""OpenBLAS for MLX on Linux, whose wheel bundles the reference BLAS, about 30 times slower.

MLX has no setting for its BLAS. The dynamic linker cannot substitute one, because libmlx's symbols
are bound when MLX is imported, and those of SciPy's OpenBLAS wheel have a prefix. NumPy can replace
a linear layer, but not the matmuls inside MLX's attention, convolutions or other libraries' models.

So this module overwrites libmlx's GOT entry for `cblas_sgemm`. That works after MLX was imported,
and affects no other library.
"""

import ctypes
import functools
import logging
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx

# Lazy, because these are installed only on Linux.
lazy import scipy_openblas32
lazy from elftools.elf.elffile import ELFFile

logger = logging.getLogger("needle.inference")


@functools.cache
def install_openblas() -> str | None:
    """Make MLX use OpenBLAS and return its description, or `None` if that is not possible."""
    if sys.platform != "linux":
        return None
    description = str(scipy_openblas32.get_openblas_config())
    sgemm_pointer = ctypes.cast(scipy_openblas32.dll.scipy_cblas_sgemm, ctypes.c_void_p)
    library_path = Path(mx.__file__).parent / "lib" / "libmlx.so"
    try:
        address = _find_got_entry(library_path, "cblas_sgemm")
        # Through /proc, an unwritable address raises `OSError` instead of crashing the process.
        with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
            memory.seek(address)
            memory.write(bytes(sgemm_pointer))
    except (OSError, ValueError, TypeError) as error:
        logger.warning("MLX keeps its own BLAS, and will be far slower: %s", error)
        return None
    return description


def describe_blas() -> str:
    """Return the name of the BLAS that models use. On Linux, this installs OpenBLAS."""
    if sys.platform == "darwin":
        return "Accelerate"
    return install_openblas() or "MLX's own, which is slow"


def _find_got_entry(library_path: Path, symbol_name: str) -> int:
    """Return the address of the pointer through which a loaded library calls `symbol_name`."""
    with library_path.open("rb") as file:
        elf: Any = ELFFile(file)
        relocations = elf.get_section_by_name(".rela.plt")
        symbols = elf.get_section(relocations["sh_link"])
        (offset,) = (
            relocation["r_offset"]
            for relocation in relocations.iter_relocations()
            if symbols.get_symbol(relocation["r_info_sym"]).name == symbol_name
        )
    # ctypes documents `_handle`. It points to the link map, which starts with the load address.
    load_address = ctypes.c_size_t.from_address(ctypes.CDLL(str(library_path))._handle).value
    return load_address + int(offset)
