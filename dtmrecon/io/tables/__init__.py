"""The column tables that readers return, and their conversion to geometry."""
