"""Gives vectors to nodes that have features and few edges or none, for any model, at export.

A ridge regression from a catalogue's columns onto the trained vectors predicts them.
"""
