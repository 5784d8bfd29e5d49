"""Hand each call to the best backend for it, check the result, and keep count of what ran."""
