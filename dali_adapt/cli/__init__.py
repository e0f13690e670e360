"""The ``dali-adapt`` command."""
