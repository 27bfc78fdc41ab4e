# Built only on request: cmake --build --preset release --target micro_benchmarks product_benchmark
find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(micro_benchmarks EXCLUDE_FROM_ALL
    kernel_benchmark.cc table_benchmark.cc wire_benchmark.cc)
  target_link_libraries(micro_benchmarks PRIVATE cleave benchmark::benchmark)
endif()

find_library(CLEAVE_XSMM xsmm)
find_library(CLEAVE_XSMM_NO_BLAS xsmmnoblas)
if(CLEAVE_XSMM)
  add_executable(product_benchmark EXCLUDE_FROM_ALL product_benchmark.cc)
  target_link_libraries(product_benchmark PRIVATE cleave Eigen3::Eigen ${OpenMP_CXX_LIBRARIES}
                        ${CLEAVE_DNNL} ${CLEAVE_XSMM} ${CLEAVE_XSMM_NO_BLAS})
  # Eigen gets all that this CPU has.
  target_compile_options(product_benchmark PRIVATE -march=native -ffp-contract=fast
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
endif()
