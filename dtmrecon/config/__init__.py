"""The configuration schema, the options that set it, and the merging of their sources."""
