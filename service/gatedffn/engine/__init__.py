"""An engine: the process that holds one device's modules, and runs their batches."""
