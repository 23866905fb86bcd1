"""What a model is trained to do. One task a file, on the base class in `task.py`."""
