find_package(GTest REQUIRED)
include(GoogleTest)

# What the tsan preset builds and runs.
add_custom_target(threaded_tests)

# One binary per folder, of every .cc file directly in it.
function(cleave_test name folder library)
  cmake_parse_arguments(ARG THREADED "" "" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  if(NOT sources OR NOT TARGET ${library})
    return()
  endif()
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${library} GTest::gmock GTest::gtest_main)
  # Test bodies gain nothing from the optimizer, which would double their build time.
  target_compile_options(${name} PRIVATE -O0)
  set(label ${name})
  if(ARG_THREADED)
    add_dependencies(threaded_tests ${name})
    set(label threaded_${name})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 120 LABELS ${label})
endfunction()

cleave_test(framework_tests framework cleave_checkpoints THREADED)
cleave_test(operators_tests operators cleave_build)
cleave_test(rpc_tests rpc cleave THREADED)
file(GLOB simulator CONFIGURE_DEPENDS rpc/simulator/*.cc)
target_sources(rpc_tests PRIVATE ${simulator})
# The simulator must be quick, and the linker would prefer these files' unoptimized copies of the
# standard library's templates to the libraries' own.
target_compile_options(rpc_tests PRIVATE $<$<CONFIG:Release>:-O1>)
cleave_test(data_tests engine/data cleave_data THREADED)
cleave_test(engine_tests engine cleave THREADED)
target_compile_definitions(engine_tests PRIVATE CLEAVE_GOLDEN_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/golden")

if(TARGET cleave_cuda)
  add_subdirectory(cuda/emulator)
endif()
