"""The graft method: replace parts of an object with those of a target-class image."""
