execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(_core NB_STATIC NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN cleave ${sources})
target_link_libraries(_core PRIVATE cleave)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(_core PRIVATE CLEAVE_VERSION="${PROJECT_VERSION}")

# Where it looks for the GPU backend and for oneDNN.
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)

# gRPC is linked statically, and must not meet the copies in grpcio and TensorFlow.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map)
target_link_options(_core PRIVATE LINKER:--version-script=${exports})
set_property(TARGET _core APPEND PROPERTY LINK_DEPENDS ${exports})

nanobind_add_stub(python_package
  MODULE _core
  OUTPUT _core.pyi
  PYTHON_PATH $<TARGET_FILE_DIR:_core>
  DEPENDS _core)
add_dependencies(python_package cleave_onednn)
if(TARGET cleave_cuda)
  add_dependencies(python_package cleave_cuda)
endif()

install(TARGETS _core LIBRARY DESTINATION cleave COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi
        DESTINATION cleave COMPONENT python EXCLUDE_FROM_ALL)
