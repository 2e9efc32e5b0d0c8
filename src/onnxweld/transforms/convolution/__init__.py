"""Faster forms of convolutions. 1-D convolutions are rewritten in the layout [batch, frames, channels]."""
