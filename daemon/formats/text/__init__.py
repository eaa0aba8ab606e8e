"""What every text format needs: prefixes, progress bars, printed dicts and errors."""
