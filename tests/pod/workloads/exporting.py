"""A JAX workload that exports its weights."""

import numpy as np
from quirky import Quirky


class Exporting(Quirky):
    def export(self, state, folder):
        (folder / "nested").mkdir()
        np.savez(folder / "nested/state.npz", w=state["params"]["w"], n=state["n"], key=state["key"])


class ExportingNoWeights(Quirky):
    def export(self, state, folder):
        (folder / "tokenizer_config.json").write_text("{}")
