"""NumPy's .npz: a zip archive of .npy files, stored or deflated."""
