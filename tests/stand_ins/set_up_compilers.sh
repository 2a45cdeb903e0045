#!/usr/bin/env bash
# AMD's, NVIDIA's and Intel's OpenCL compilers, for test_compilers.py.
source "$(dirname "$0")/common.sh"

install_from_debian clang-19
unpack_from_debian rocm-device-libs libclc-15 \
    intel-opencl-icd libigc1 libigdfcl1 libigdgmm12 libopencl-clang14 libllvmspirvlib14
"$checkout/.venv/bin/uv" pip install --quiet --no-deps --target nvidia \
    "nvidia-cuda-nvcc-cu12==12.9.*" "nvidia-cuda-nvdisasm==13.*"
