"""Operations on lists of token IDs, and on their lengths."""


def count_common_prefix(first: list[int], second: list[int]) -> int:
    """Return the number of leading tokens that are equal in both lists."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
