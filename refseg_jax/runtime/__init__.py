"""Process set-up, multi-host coordination, sharding and preemption."""
