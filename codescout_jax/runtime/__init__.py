"""The process around the work: devices, hosts, signals and the background event loop."""
