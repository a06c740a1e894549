"""The file formats that rows come from and records go to."""
