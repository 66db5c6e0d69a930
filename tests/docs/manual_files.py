"""Small files under the names that the manual's examples use.

They need no extra, because the Gluon and GPU environments write them too.
"""

import gzip
import sqlite3
import struct
import tarfile
from contextlib import closing

import numpy as np
from PIL import Image

from feedline.cli.sample_images import write_sample_folder


def write_example_files(root):
    folder = root / "imagenet" / "train"
    write_sample_folder(folder, 4)
    photographs = sorted(folder.rglob("*.jpg"))
    rows = [f"{path.relative_to(folder)},{path.parent.name}\n" for path in photographs]
    folder.with_suffix(".csv").write_text("".join(["path,label\n", *rows]))
    for number, path in enumerate(photographs):
        (label := root / "label").write_text(str(number))
        with tarfile.open(root / "imagenet" / f"train-{number:03}.tar", "w") as shard:
            shard.add(path, f"{number}.jpg")
            shard.add(label, f"{number}.cls")
            for field, text in (("txt", f"A photograph of class {number}."), ("json", '{"score": 0.5}')):
                label.write_text(text)
                shard.add(label, f"{number}.{field}")

    with closing(sqlite3.connect(root / "photos.db")) as database, database:
        database.execute("CREATE TABLE images (data, class)")
        images = [(path.read_bytes(), path.parent.name) for path in photographs]
        database.executemany("INSERT INTO images VALUES (?, ?)", images)

    (root / "signals").mkdir()
    for number in range(4):
        np.full(4, number, np.float32).tofile(root / "signals" / f"{number}.f32")

    (root / "data").mkdir()
    for name, shape in (("images-idx3", (4, 28, 28)), ("labels-idx1", (4,))):
        header = struct.pack(f">{1 + len(shape)}I", 0x0800 + len(shape), *shape)
        (root / "data" / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header + bytes(np.prod(shape))))

    (root / "street.jpg").write_bytes(photographs[0].read_bytes())
    with Image.open(photographs[0]) as street:
        street.convert("L").save(root / "street.png")

    # Importing torch would cost seconds each time, and tests/compat/autopatch covers its loader.
    (root / "project").mkdir()
    for script in ("train.py", "project/train.py"):
        (root / script).write_text("import sys\nassert sys.argv[1:] in ([], ['--epochs', '90'])\n")
    return root
