"""Lowerings. Each emits a recognized computation in the fastest form that the target supports, or refuses."""
