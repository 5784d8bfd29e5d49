"""The ComfyUI side of the pack. Nothing outside this folder imports ComfyUI."""
