"""`Model`, its heads, its precision, and the record of where it came from."""
