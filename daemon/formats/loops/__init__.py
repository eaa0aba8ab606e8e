"""Training loops that print as they please: pairs on a line, blocks, boxes, printed dicts and bars."""
