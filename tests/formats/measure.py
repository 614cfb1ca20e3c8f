"""Times reading plus writing against a framework's own load plus save (Linux only).

python tests/formats/measure.py torch|paddle|mindspore|safetensors [--tensors N]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from polyopt.checkpoint.formats.arrays import NAME_TABLE
from polyopt.checkpoint.formats.reading import read
from polyopt.checkpoint.formats.writing import write

SUFFIXES = {"torch": "pt", "paddle": "pdparams", "mindspore": "ckpt", "safetensors": "safetensors"}
LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768), *[(768,)] * 8]
DISTILGPT2 = [(50257, 768), (1024, 768), *LAYER * 6]
ROUNDS = 3


def native_functions(kind):
    if kind == "torch":
        import torch

        return (lambda path: torch.load(path, weights_only=True)), torch.save
    if kind == "paddle":
        import paddle

        return paddle.load, paddle.save
    if kind == "mindspore":
        import mindspore

        return mindspore.load_checkpoint, mindspore.save_checkpoint
    import safetensors.numpy

    return safetensors.numpy.load_file, safetensors.numpy.save_file


def median_seconds(work, output):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        output.unlink()
    return statistics.median(times)


def private_bytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def native(kind, source, output, shapes):
    load, save = native_functions(kind)
    write(kind, output, {f"w{n}": np.full(shape, n, "float32") for n, shape in enumerate(shapes)})
    save(load(str(output)), str(source))
    output.unlink()
    return f"{median_seconds(lambda: save(load(str(source)), str(output)), output):.2f} s"


def ours(kind, source, output, transposed):
    if kind == "torch":
        native_functions(kind)  # Neither side is charged for the import.
    before, samples, finished = private_bytes(), [], threading.Event()

    def sample():
        while not finished.wait(0.01):
            samples.append(private_bytes())

    def work():
        tree = read(source).tree
        if transposed:
            tree = {name: array.T for name, array in tree.items() if name != NAME_TABLE}
        write(kind, output, tree)

    threading.Thread(target=sample, daemon=True).start()
    seconds = median_seconds(work, output)
    finished.set()
    return f"{seconds:.2f} s, {(max(samples) - before) / 1e6:.0f} MB more private memory"


def in_new_process(*call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(*call).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SUFFIXES)
    parser.add_argument("--tensors", type=int, help="that many 32 x 32 tensors, instead of 1 GB")
    options = parser.parse_args()
    kind = options.kind
    shapes = [(32, 32)] * options.tensors if options.tensors else DISTILGPT2 * 3
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.{SUFFIXES[kind]}") for name in ("source", "output")]
        print(f"{kind}, its own:", in_new_process(native, kind, *files, shapes))
        print(f"polyopt, {files[0].stat().st_size / 1e6:.0f} MB:", end=" ")
        print(in_new_process(ours, kind, *files, False))
        print("polyopt, all transposed:", in_new_process(ours, kind, *files, True))


if __name__ == "__main__":
    main()
