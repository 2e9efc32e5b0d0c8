"""The optimization pipeline: prepares a model bundle, builds its variants and selects one."""
