"""What `install.py` and `doctor` do. Nothing here runs inside ComfyUI."""
