"""The sizes that suit each kind of device. Sizes of memory are counts of numbers, not of bytes."""

from typing import NamedTuple

from jaxem.numerics.control import on_cpu


class Device(NamedTuple):
    """How work is cut up. The *width* of a pass is how many numbers it holds for each row.

    Attributes:
        longest_tile: In rows. A scatter or a matrix product may add a tile's rows one by one, so this bounds their
            rounding error.
        tile: The numbers in a tile. On a CPU that is enough for XLA to split it among cores.
        narrow: Under this width a tile is kept in one core's cache, and several tiles may run on the cores at once.
        narrow_tile: The numbers in such a tile.
        too_large: A tile on which a careful kernel would make a larger array than this is worked on in pieces.
        piece: The size of that array for each piece.
        batch_of_tiles: A pass visits as many tiles at once, under `vmap`, as keep its largest array under this size.
        batch_of_fits: The numbers that the lanes of a mapped fit hold at once.
        fewest_fits: A smaller batch is slower than one fit at a time.
        alike_width: Up to this width, fits from given starts go in batches that are large enough for several cores.
        sequence_tile: Time steps times states in a tile of sequences.
        sequence_lanes: How many sequences, or chunks of them, a recursion over time should advance at once.
        block_cells, block_rows: The most in a block of a stream: enough that starting its work costs little.
    """

    longest_tile: int
    tile: int
    narrow: int
    narrow_tile: int
    too_large: int
    piece: int
    batch_of_tiles: int
    batch_of_fits: int
    fewest_fits: int
    alike_width: int
    sequence_tile: int
    sequence_lanes: int
    block_cells: int
    block_rows: int


CPU = Device(
    longest_tile=2**12,
    tile=2**21,
    narrow=160,
    narrow_tile=2**16,
    too_large=2**21,
    piece=2**18,
    batch_of_tiles=0,
    batch_of_fits=2**21,
    fewest_fits=8,
    alike_width=40,
    sequence_tile=2**20,
    sequence_lanes=256,
    block_cells=2**21,
    block_rows=2**18,
)

# For GPUs and TPUs. These follow from the size of their memory, and have not been tuned on one.
ACCELERATOR = Device(
    longest_tile=2**13,
    tile=2**21,
    narrow=0,
    narrow_tile=0,
    too_large=2**26,
    piece=2**26,
    batch_of_tiles=2**26,
    batch_of_fits=2**26,
    fewest_fits=1,
    alike_width=0,
    sequence_tile=2**26,
    sequence_lanes=2**13,
    block_cells=2**25,
    block_rows=2**22,
)


def device() -> Device:
    """The sizes for the device that the code being traced will run on."""
    return CPU if on_cpu() else ACCELERATOR
