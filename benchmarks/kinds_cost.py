"""What declaring kinds costs over a long run: the speed of SafeDataLoader with kinds, over that with plain shapes.

The first epoch is timed apart, as only a loader's first samples are searched for warnings.
"""

import argparse
import statistics

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from loader_speed import epoch_seconds, loader_for, row
from safeloader import kinds
from workloads import LABEL, ROW, TEXT, TOKENS, WORKLOADS


def tokens(shape):
    vocabulary = {f"w{number}": number for number in range(30_000)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "w0")))
    return kinds.Tokens(tokenizer, shape=shape)


def columns(number, shape):
    return kinds.Columns([f"c{column}" for column in range(number)], shape=shape)


def schemas_with_kinds():
    """The schema of each workload to which a kind applies, by the beginning of its name."""
    image = (kinds.Image("float32[3, 224, 224]"), LABEL)
    boxes = {"boxes": kinds.Boxes("xyxy", shape="float32[N, 4]"), "labels": "int64[N]"}
    return {
        "TensorDataset": (columns(32, "float32[32]"), LABEL),
        "NumPy windows": columns(4, "float32[90, 4]"),
        "Dict of three": TOKENS | {"ids": tokens("int64[128]")},
        "Image tensors": image,
        "JPEG": image,
        "Token tensors": (tokens("int64[T]"), LABEL),
        "Speech features": (columns(80, "float32[T, 80]"), LABEL),
        "Dicts of Python": TEXT | {"ids": tokens("int[T]")},
        "A datasets table": ROW | {"ids": tokens("int[128]")},
        "The same": ROW | {"ids": tokens("int[128]")},
        "Detection": (kinds.Image("float32[3, H, W]"), boxes),
        "A stream": TOKENS | {"ids": tokens("int64[128]")},
        ".npy files": (kinds.Image("float32[3, 32, 32]"), LABEL),
        "Small vectors": (columns(16, "float32[16]"), LABEL),
    }


def measure(workload, schema, workers, rounds):
    """The ratio of the speeds, as a median over epochs that both take in turn, and the first epoch's extra time."""
    dataset = workload.make()
    loaders = [loader_for("safe", each, dataset, workers) for each in (workload, workload._replace(schema=schema))]
    first, *times = [[epoch_seconds(loader) for loader in loaders] for _ in range(rounds + 1)]
    ratio = statistics.median(plain / with_kinds for plain, with_kinds in times)
    return f"**{ratio:.2f}×**", f"{1000 * (first[1] - first[0]):+.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a part of a workload's name")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    options = parser.parse_args()
    headings = [heading for workers in options.workers for heading in (f"{workers} workers", "First epoch, ms")]
    row("Kinds against plain shapes", *headings)
    print("|---" * (1 + len(headings)) + "|")
    for beginning, schema in schemas_with_kinds().items():
        (workload,) = [workload for workload in WORKLOADS if workload.name.startswith(beginning)]
        if options.only in workload.name:
            cells = [cell for workers in options.workers for cell in measure(workload, schema, workers, options.rounds)]
            row(workload.name, *cells)


if __name__ == "__main__":
    main()
