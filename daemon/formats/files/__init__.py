"""Formats that own a whole file: documents, tables and binary records."""
