"""Previews, plots and HTML reports, rendered without a display."""
