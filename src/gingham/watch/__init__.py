"""`gingham watch`: what the hardware and the engine tell of themselves. It never imports torch."""
