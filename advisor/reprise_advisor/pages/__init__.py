"""Reports. Each is laid out once, as a document, and shown in a terminal or as a page."""
