"""Boxes within rows as samples."""
