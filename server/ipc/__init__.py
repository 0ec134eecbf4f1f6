"""The channel between processes, and the messages of each kind of process. Importing these loads no native code."""
