"""What check, audit and compare find. They change no model."""
