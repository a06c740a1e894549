"""Runs a job's workers on a Ray cluster.

    the job (client.py) ── Ray's driver, a child of the job (driver.py) ── an actor on a node ── an engine's process

Only the driver and the actors import Ray. It takes over signals, prints, and ends its process when the cluster's head
is lost, none of which may happen to the process that keeps the journal.
"""
