# Built only on request: cmake --build --preset release --target micro_benchmarks
find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(micro_benchmarks EXCLUDE_FROM_ALL ${sources})
target_link_libraries(micro_benchmarks PRIVATE cleave benchmark::benchmark)
