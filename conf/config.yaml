# pipelines/config.py has every key, with its default and meaning.
defaults:
  - schema
  - pipeline: train
  - workload: jax_lm
  - model: tiny
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

slice: null

train:
  batch_size: ${oc.select:model.batch_size,32}
  sharding: ${oc.select:model.sharding,replicated}
  mesh: ${oc.select:model._mesh_,null}

checkpoint:
  every: ${oc.select:workload._checkpoint_every_,${oc.select:model._checkpoint_every_,20}}

hydra:
  run:
    dir: ${records_folder:outputs}/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: ${records_folder:multirun}/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  # Hydra would save the config with its secrets. The pipeline writes .hydra/ itself, without them.
  output_subdir: null
  callbacks:
    sweep_file:
      _target_: pipelines.saved_config.SweepFileWithoutSecrets
    checkpoint_folders:
      _target_: pipelines.sweep.CheckpointFolders
