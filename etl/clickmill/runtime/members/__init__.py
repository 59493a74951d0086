"""This package runs long-lived processes that talk to each other, and may come and go.

Such a process is a *member* of a job. Unlike the ranks of a process group, members do not have to
start together, and the loss of one need not end the others.

- comms.py carries their messages, over Dask's comms with the job's own TLS certificate.
- sites.py describes the places where they can run, and launchers.py starts them there.
- roster.py watches them from the job's process, and member.py is their side of that.
"""
