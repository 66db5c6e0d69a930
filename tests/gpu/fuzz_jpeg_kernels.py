"""Runs the JPEG kernels on mutated files, on the host, under AddressSanitizer and UBSan.

A file that is neither declined nor flagged must have the CPU's pixels.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "transforms"))  # For `sample_images`.

import numpy as np
from host_kernels import run_on_host, run_sanitized
from jpeg_cases import SAMPLINGS, assert_unflagged_are_exact, decode_files, random_windows
from sample_images import encode, jpeg


def originals(random):
    codings = [{}, {"optimize": True}, {"restart_marker_blocks": 1}, {"restart_marker_blocks": 7}]
    files = [
        jpeg(*random.integers(1, 70, 2), sampling, quality=int(random.integers(1, 101)), **coding)
        for sampling in SAMPLINGS
        for coding in codings
    ]
    flat = encode(np.full((200, 200, 3), random.integers(256, size=3), np.uint8), optimize=True)
    return [*files, flat, jpeg(190, 190, "4:4:4", quality=100)]  # The last has several groups.


def mutated(original, random):
    data = bytearray(original)
    scan = data.index(b"\xff\xda")
    starts = [data.index(marker) for marker in (b"\xff\xdb", b"\xff\xc0", b"\xff\xc4", b"\xff\xda")]
    for _ in range(random.choice([1, 1, 1, 2, 6])):
        count = int(2 ** random.uniform(0, 9))
        if random.random() < 0.35:  # The headers keep their lengths.
            at = (
                random.choice(starts) + random.integers(20)
                if random.random() < 0.6
                else random.integers(scan)
            )
            kind = random.integers(2)
        else:
            at, kind = random.integers(scan + 10, len(original)), random.integers(6)
        at = min(int(at), len(data) - 3)
        if kind == 0:
            data[at] ^= 1 << random.integers(8)
        elif kind == 1:
            data[at] = random.choice([0, 1, 2, 17, 33, 34, 255, random.integers(256)])
        elif kind == 2:
            del data[at : min(at + count, len(data) - 2)]
        elif kind == 3:
            data[at:at] = random.bytes(count).replace(b"\xff", b"\xff\0")
        elif kind == 4:
            data[at:at] = (b"\0", b"\xff\0", b"\xaa")[random.integers(3)] * count
        else:
            data[at:at] = data[at : at + count]
    return bytes(data)


def fuzz(run_commands, files, seed):
    random, counts = np.random.default_rng(seed), Counter()
    while counts.total() < files:
        sources = originals(random)
        # Small batches put more files at the ends of buffers, where the sanitizer sees an overrun.
        for size in (1, 1, 1, 1, 2, 4, 40, 100):
            batch = [mutated(sources[each], random) for each in random.integers(len(sources), size=size)]
            channels = random.choice([3, 3, 3, 1])
            decoded = decode_files(
                run_commands,
                batch,
                lambda sizes: random_windows(sizes, random),
                seed=counts.total(),
                channels=int(channels),
            )
            counts["declined"] += int((~decoded.accepted).sum())
            counts["flagged"] += int((decoded.status != 0).sum())
            counts["exact"] += assert_unflagged_are_exact(batch, decoded, int(channels))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--here", action="store_true", help="start no process with the sanitizers")
    options = parser.parse_args()
    if options.here:
        print(dict(fuzz(run_on_host, options.files, options.seed)))
    else:
        print(run_sanitized(__file__, *sys.argv[1:], "--here"), end="")


if __name__ == "__main__":
    main()
