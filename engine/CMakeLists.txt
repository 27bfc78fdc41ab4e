add_subdirectory(data)

cleave_layer(cleave
  PUBLIC cleave_framework cleave_operators cleave_transpiler cleave_rpc cleave_data
  PRIVATE ${CLEAVE_PROMETHEUS_CPP_PULL} ${CLEAVE_PROMETHEUS_CPP_CORE}
  EXCLUDE data/ bin/)
target_include_directories(cleave INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
add_library(Cleave::cleave ALIAS cleave)

# A wheel has `cleave pserver` instead.
if(NOT SKBUILD)
  add_executable(cleave-pserver bin/pserver.cc)
  target_link_libraries(cleave-pserver PRIVATE cleave)
  target_compile_definitions(cleave-pserver PRIVATE CLEAVE_VERSION="${PROJECT_VERSION}")
  # It only parses options, which the optimizer would take most of a minute over.
  target_compile_options(cleave-pserver PRIVATE -Og)
  install(TARGETS cleave-pserver)
endif()
