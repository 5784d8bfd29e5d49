"""What `install.py` and `doctor` do. Inside ComfyUI only `doctor` is used, by the panel."""
