"""The process that `gatedffn serve` starts: it starts, watches and drains the others."""
