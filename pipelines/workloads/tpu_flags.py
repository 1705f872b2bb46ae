"""Flags for the TPU's compiler, by the kind of device. docs/tuning.md names the recipe that each set comes from."""

from collections.abc import Mapping

_OVERLAP = {
    "xla_enable_async_all_gather": True,
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_FUSED_GATHERS = {"xla_tpu_enable_async_collective_fusion_fuse_all_gather": True}
_BETWEEN_SLICES = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}
_V5E = _OVERLAP | _FUSED_GATHERS | _BETWEEN_SLICES
_V5P = {
    **_OVERLAP,
    **_BETWEEN_SLICES,
    "xla_enable_async_collective_permute": True,
    "xla_tpu_enable_ag_backward_pipelining": True,
    "xla_tpu_megacore_fusion_allow_ags": False,
}
_V6E = {**_OVERLAP, **_FUSED_GATHERS, "xla_tpu_scoped_vmem_limit_kib": 96 * 1024}
_TPU7X = {
    "xla_enable_async_all_gather": True,
    "xla_tpu_scoped_vmem_limit_kib": 64 * 1024,
    **{
        f"xla_tpu_enable_sparse_core_collective_offload_{kind}": True
        for kind in ("all_gather", "all_reduce", "reduce_scatter")
    },
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": False,
    "xla_tpu_use_tc_device_shape_on_sc": True,
    "xla_sc_disable_megacore_partitioning": True,
}
_BY_KIND: dict[str, Mapping[str, int]] = {
    "TPU v4": {"xla_enable_async_all_gather": True},
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
    "TPU7x": _TPU7X,
}


def recipe_flags(device_kind: str) -> Mapping[str, int]:
    return _BY_KIND.get(device_kind, {})
