"""Sources of images, their decoding and augmentation, and batches."""
