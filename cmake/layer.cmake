# These have no loops to vectorize, and -O3 would add a third to their build time.
set(CLEAVE_SCALAR_FOLDERS "framework/ir|transpiler|engine/build")

# A layer is one static library made of every source file in the current folder. It can link only
# the layers that it names.
function(cleave_layer target)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE;EXCLUDE" ${ARGN})
  # Relative names keep the checkout's path, which may hold a +, out of the patterns.
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.cc)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  foreach(pattern IN LISTS ARG_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "^${folder}/${pattern}")
  endforeach()
  add_library(${target} STATIC)
  foreach(source IN LISTS sources)
    target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/${source})
    if(source MATCHES "^(${CLEAVE_SCALAR_FOLDERS})/")
      set_property(SOURCE ${PROJECT_SOURCE_DIR}/${source} APPEND
                   PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
    endif()
  endforeach()
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_features(${target} INTERFACE cxx_std_20)
  target_link_libraries(${target} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})

  file(GLOB_RECURSE protos CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.proto)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  foreach(proto IN LISTS protos)
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${generated}/${proto})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
      COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR} --cpp_out=${generated}
              ${PROJECT_SOURCE_DIR}/${proto}
      DEPENDS ${PROJECT_SOURCE_DIR}/${proto})
    target_sources(${target} PRIVATE ${stem}.cc)
    target_include_directories(${target} SYSTEM PRIVATE ${generated})
    target_link_libraries(${target} PRIVATE protobuf::libprotobuf-lite)
  endforeach()
endfunction()
