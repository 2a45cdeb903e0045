"""Metal, Vulkan and Direct3D 12, through wgpu."""
