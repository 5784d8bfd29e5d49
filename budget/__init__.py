"""Plan, compute, judge and repair a call, so that it stays under its ceiling."""
