"""Size limits on input, and the checks that enforce them."""

from gluon_car.base.errors import FormatError

MAX_FILE_BYTES = 2 << 30
MAX_COMPRESSION_RATIO = 200  # geometry typically compresses about 10:1
RATIO_EXEMPT_BYTES = 1 << 26  # data up to this decompressed size may have any compression ratio
MAX_FACES = 20_000_000
MAX_POINTS = 50_000_000
MAX_INSTANCES = 2_000_000  # of meshes and groups in one scene graph
MAX_CLOUDS = 1_000_000  # in one HDF5 file
MAX_IMAGE_SIDE = 8192
MAX_VIEW_SIDE = 2048
MAX_VIEWS = 360


def validate_element_counts(*, point_count: int = 0, face_count: int = 0) -> None:
    """Raise FormatError if `point_count` or `face_count` is negative or exceeds its limit.

    The limits are MAX_POINTS and MAX_FACES. Call before allocating.
    """
    if point_count < 0 or face_count < 0:
        raise FormatError(
            f"expected non-negative counts in the header, got {point_count=}, {face_count=}"
        )
    if face_count > MAX_FACES:
        raise FormatError(
            f"face count {face_count:,} exceeds the limit of {MAX_FACES:,}; decimate the mesh"
        )
    if point_count > MAX_POINTS:
        raise FormatError(
            f"point count {point_count:,} exceeds the limit of {MAX_POINTS:,}; subsample the points"
        )


def validate_decompressed_size(decompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise FormatError if `decompressed_bytes` or the compression ratio exceeds its limit."""
    if decompressed_bytes > MAX_FILE_BYTES:
        raise FormatError(
            f"decompressed size of {decompressed_bytes:,} bytes exceeds the limit of "
            f"{MAX_FILE_BYTES >> 30} GiB"
        )
    validate_compression_ratio(decompressed_bytes, compressed_bytes)


def validate_compression_ratio(decompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise FormatError if `decompressed_bytes / compressed_bytes` exceeds MAX_COMPRESSION_RATIO.

    Data that decompresses to at most RATIO_EXEMPT_BYTES is exempt.
    """
    if decompressed_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise FormatError(
            f"compression ratio exceeds the limit of {MAX_COMPRESSION_RATIO}: "
            f"{compressed_bytes:,} bytes decompress to {decompressed_bytes:,}"
        )


def compute_reader_limits(input_bytes: int) -> tuple[int, float]:
    """Return the memory in bytes and the CPU seconds allowed for parsing `input_bytes` of input."""
    return (1 << 29) + MAX_COMPRESSION_RATIO * input_bytes, 20 + input_bytes / 1e5
