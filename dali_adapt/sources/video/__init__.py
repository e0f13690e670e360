"""Video files, decoded by PyAV. A frame is a row, and a file is a segment."""
