"""What the OpenCL and WebGPU targets share."""
