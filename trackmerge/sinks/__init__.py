"""One module a tracker, and the forwarder that feeds them."""
