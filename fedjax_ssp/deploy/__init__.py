"""The real clock: devices as threads or processes, reached through a transport."""
