"""The worker process, its client, and the messages between them. No module here imports slicer or qt."""
