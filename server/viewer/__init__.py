"""The viewer is a local page for reading trajectory files. It loads nothing from elsewhere, and changes nothing."""
