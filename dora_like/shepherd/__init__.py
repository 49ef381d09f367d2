"""Brings the jobs in line with what a grid asks for."""
