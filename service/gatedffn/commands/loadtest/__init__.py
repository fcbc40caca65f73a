"""`gatedffn loadtest`: what a running server does under load. It never imports torch."""
