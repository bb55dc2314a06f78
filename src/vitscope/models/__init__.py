"""`Model`, its heads and probes, its precision, and the record of where it came from."""
