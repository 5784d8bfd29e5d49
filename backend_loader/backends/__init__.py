"""One file a package. `registry` lists their backends."""
