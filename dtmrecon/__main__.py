"""`python -m dtmrecon`."""

from dtmrecon.cli import run

if __name__ == "__main__":  # a local cluster's workers import this module too
    run()
