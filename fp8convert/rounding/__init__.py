"""`convert --calibrate`: run the model on a text, and choose codes that keep its outputs."""
