"""The entry point of each child process."""
