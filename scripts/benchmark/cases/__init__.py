"""The work that is timed. Every module here is loaded, and registers its cases."""
