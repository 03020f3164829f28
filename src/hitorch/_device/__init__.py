"""The `jax` device: storage, views, random state, dispatch and the executable cache."""
