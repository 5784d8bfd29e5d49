"""The nodes for packs that run a model of their own, one file a pack."""
