"""Turns a table's columns into inputs and targets."""
