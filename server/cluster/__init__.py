"""Runs many engines behind one API server, on Ray Serve. Only the driver, a child process, imports Ray."""
