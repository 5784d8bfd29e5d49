"""One file or folder a host. Each tells a `Session` the layer and the step of the host's calls."""
