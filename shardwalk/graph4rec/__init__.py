"""Reads Graph4Rec's configs and vectors, and the environment of Paddle's launcher."""
