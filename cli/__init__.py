"""The `pplflow` command: parse arguments, call one function, print."""
