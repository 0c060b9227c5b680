compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # Every process copies the starting weights as its reference, so every process must load them.
  fsdp_cpu_ram_efficient_loading: false
