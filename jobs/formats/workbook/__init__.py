"""Workbooks as input. python-calamine reads the cells' values, and the markup modules find what it leaves out."""
