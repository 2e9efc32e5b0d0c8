"""Token pruning: removes the computation on tokens that no output depends on."""
