"""This example's data and models."""
