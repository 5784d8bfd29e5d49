"""The server side of the panel's Compare, which queues one job for each row of its table."""
