"""HDF5 files: h5py for metadata and for whatever is in doubt, direct reads for the rest."""
