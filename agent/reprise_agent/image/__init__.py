"""The stored form of a checkpoint: keys, packs and the manifest."""
