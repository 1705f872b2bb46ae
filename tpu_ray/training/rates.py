"""How fast a step went, from the counts of tokens and FLOPs that a workload may report."""

from collections.abc import Mapping, Sequence

from tpu_ray.slices.inventory import LiveSlice


def step_rates(metrics: Mapping[str, float], seconds: float, slices: Sequence[LiveSlice]) -> dict[str, float]:
    """An emulated slice has no chips, so it gets no figure that speaks of them."""
    rates, shape = {}, slices[0].shape
    if "tokens" in metrics:
        rates["train/tokens_per_s"] = metrics["tokens"] / seconds
    if slices[0].emulated:
        return rates
    if "tokens" in metrics:
        rates["train/tokens_per_s_per_chip"] = metrics["tokens"] / seconds / (shape.chips * len(slices))
    if "model_flops" in metrics:
        rates["train/mfu"] = metrics["model_flops"] / seconds / (shape.peak_flops * len(slices))
    return rates
