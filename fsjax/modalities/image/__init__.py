"""Images: framing, resizing, and the segmentation of anomaly maps."""
