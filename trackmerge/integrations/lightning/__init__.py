"""Lightning and Fabric. No module here imports either: it works with the package that the user has loaded."""
