"""Records of what ran, and the only place that makes sentences of them."""
