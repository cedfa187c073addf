"""Files and datasets in, documents out."""
