"""The `opencl` devices: OpenCL 1.2 with no extension, through pyopencl."""
