"""Hand each call to the first backend that can serve it, and keep count of what ran."""
