"""Seeing what a fit did: whether it helped, what to label next, and a report of both."""
