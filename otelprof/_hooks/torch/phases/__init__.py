"""The always-on phases of a torch step. Each module has an `install(patches)`."""
