"""The transport to workers on a Ray cluster.

    job (client.py) ── gateway.py, a child of the job ── Ray ── host.py, an actor ── the usual engine's process

Only the gateway and the hosts import Ray. It takes over signals, prints, and ends its process when the cluster's head
is lost, none of which may happen to the process that keeps the journal.
"""
