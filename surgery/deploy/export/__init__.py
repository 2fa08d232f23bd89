"""What `surgery export` writes for each kind of application. A kind is one module, with its files in `templates`."""
