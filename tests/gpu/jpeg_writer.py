"""Writes JPEGs from given codes and tables, for the cases that Pillow's encoder never makes."""

import struct

END, SIXTEEN_ZEROS = (0, 0), (15, 0)  # AC codes. A code is a run of zeros and a value.
DC_SYMBOLS, AC_SYMBOLS = list(range(16)), list(range(256))


class Table:
    """Codes of the given lengths, which must be sorted, for the first of `symbols`."""

    def __init__(self, lengths, symbols):
        self.definition = bytes(lengths.count(length) for length in range(1, 17)) + bytes(
            symbols[: len(lengths)]
        )
        self.codes, used = {}, 0
        for length, symbol in zip(lengths, symbols, strict=False):
            self.codes[symbol] = f"{used >> 16 - length:0{length}b}"
            used += 1 << 16 - length

    def bits(self, zeros, value):
        size = abs(value).bit_length()
        return self.codes[zeros << 4 | size] + (f"{(value - (value < 0)) % 2**size:0{size}b}" if size else "")


PLAIN_TABLES = Table([5] * 16, DC_SYMBOLS), Table([8] * 128 + [9] * 127, AC_SYMBOLS)


def marker(code, body):
    return struct.pack(">BBH", 0xFF, code, len(body) + 2) + body


def stuffed(bits, padding="1"):
    bits += padding * (-len(bits) % 8)
    return int("1" + bits, 2).to_bytes(len(bits) // 8 + 1, "big")[1:].replace(b"\xff", b"\xff\0")


def block_bits(block, tables=PLAIN_TABLES):
    """A block is a DC difference and then its AC codes."""
    return tables[0].bits(0, block[0]) + "".join(tables[1].bits(*code) for code in block[1:])


def write_jpeg(height, width, segments, tables=(PLAIN_TABLES,), *, interval=0, step=1):
    """A grey or 4:4:4 file, with a pair of `tables` for each component. `segments` are coded bytes."""
    numbers = range(len(tables))
    frame = struct.pack(">BHHB", 8, height, width, len(tables)) + b"".join(
        bytes([n + 1, 17, 0]) for n in numbers
    )
    scan = bytes([len(tables), *(byte for n in numbers for byte in (n + 1, 17 * n)), 0, 63, 0])
    parts = [b"\xff\xd8", marker(0xDB, b"\x10" + struct.pack(">H", step) * 64), marker(0xC1, frame)]
    parts += [
        marker(0xC4, bytes([16 * kind + n]) + tables[n][kind].definition) for n in numbers for kind in (0, 1)
    ]
    parts += [marker(0xDD, struct.pack(">H", interval)), marker(0xDA, scan), segments[0]]
    parts += [bytes([0xFF, 0xD0 + number % 8]) + segment for number, segment in enumerate(segments[1:])]
    return b"".join([*parts, b"\xff\xd9"])


def row_of_blocks(blocks, tables=(PLAIN_TABLES,), **options):
    bits = "".join(block_bits(block, tables[number % len(tables)]) for number, block in enumerate(blocks))
    return write_jpeg(8, 8 * len(blocks) // len(tables), [stuffed(bits)], tables, **options)
