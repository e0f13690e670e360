"""The ``cache`` argument: rows that are read once and kept on the host, a disk or the device."""
