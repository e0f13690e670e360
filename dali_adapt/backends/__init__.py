"""Running a field's transforms on a slab, and putting it on the device."""
