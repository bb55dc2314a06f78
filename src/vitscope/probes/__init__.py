"""Probes: a linear head that is fitted on a frozen backbone, and so turns it into a classifier."""
