# The GPU backend takes minutes to build, so by default only a machine with a GPU does.
set(CLEAVE_CUDA AUTO CACHE STRING "Build libcleave_cuda.so if nvcc is found: ON, OFF or AUTO")
# The second device is that of WSL.
if(NOT CLEAVE_CUDA OR (CLEAVE_CUDA STREQUAL AUTO AND NOT EXISTS /dev/nvidiactl AND NOT EXISTS /dev/dxg))
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

# Ampere and Hopper, and PTX for later GPUs.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to compile for")
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
# CMake knows this from 3.25.2 on, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
find_package(CUDAToolkit 12)
if(TARGET CUDA::cublas)
  add_subdirectory(operators/cuda)
endif()
