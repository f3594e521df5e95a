"""The command line, with a module or a package for each command."""
