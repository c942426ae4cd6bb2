"""Vertebral levels and label maps, and the segmentation, partition and morphometry of vertebrae."""
