# The GPU backend's own source, compiled as plain C++ against the emulator.
cleave_cuda_backend(cleave_cuda_emulated)
target_sources(cleave_cuda_emulated PRIVATE cublas.cc memory.cc missing_ops.cc runtime.cc)
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/operators/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
target_include_directories(cleave_cuda_emulated PRIVATE include)
target_include_directories(cleave_cuda_emulated SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(cleave_cuda_emulated PRIVATE -O1)
