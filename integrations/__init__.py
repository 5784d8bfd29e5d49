"""One file a host. Each tells a `Session` the layer and the step of the host's attention calls."""
