"""The commands. Each has one config class, which gives its flags, its Python keywords and its help."""
