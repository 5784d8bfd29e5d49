"""One call: select a backend, run it, verify the result, and fall back."""
