import sys

import numpy as np
import ray


def to_tokens(record):
    return {"tokens": np.frombuffer(record["text"].strip().encode()[:33].ljust(33), np.uint8).tolist()}


source, target = sys.argv[1:]
lines = ray.data.read_text(source).filter(lambda record: len(record["text"].strip()) > 20)
lines.map(to_tokens).write_parquet(target, mode="error")
