# cleave_part(cleave_NAME FOLDER [USES part...] [HEADERS file...] [PUBLIC library...]
#             [PRIVATE library...] [SCALAR] [EXCLUDE subfolder])
#
# A part is one static library of every source file in a folder, with the HEADERS that lie outside
# it. It can use only parts that were declared before it, and the build fails if it includes a
# header of any other. So there is no cycle between parts.
# SCALAR code has no loops to vectorize, and -O3 would add a third to its build time.
function(cleave_part target folder)
  cmake_parse_arguments(ARG SCALAR EXCLUDE "USES;HEADERS;PUBLIC;PRIVATE" ${ARGN})
  # Relative names keep the checkout's path, which may hold a +, out of the patterns.
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
       ${PROJECT_SOURCE_DIR}/${folder}/*.cc ${PROJECT_SOURCE_DIR}/${folder}/*.h
       ${PROJECT_SOURCE_DIR}/${folder}/*.proto)
  if(ARG_EXCLUDE)
    list(FILTER files EXCLUDE REGEX "^${folder}/${ARG_EXCLUDE}/")
  endif()
  list(APPEND files ${ARG_HEADERS})
  list(TRANSFORM files PREPEND ${PROJECT_SOURCE_DIR}/)
  add_library(${target} STATIC ${files})
  set_property(GLOBAL APPEND PROPERTY CLEAVE_PARTS ${target})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_features(${target} INTERFACE cxx_std_20)
  target_link_libraries(${target} PUBLIC ${ARG_USES} ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  if(ARG_SCALAR)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O2>)
  endif()

  if(TARGET cleave_headers)
    target_precompile_headers(${target} REUSE_FROM cleave_headers)
  endif()

  set(visible ${folder}/ ${ARG_HEADERS})
  foreach(used IN LISTS ARG_USES)
    if(NOT TARGET ${used})
      message(FATAL_ERROR "${target} cannot use ${used}, which is not declared before it")
    endif()
    get_target_property(inherited ${used} CLEAVE_VISIBLE)
    list(APPEND visible ${inherited})
  endforeach()
  list(REMOVE_DUPLICATES visible)
  set_target_properties(${target} PROPERTIES CLEAVE_VISIBLE "${visible}")
  add_custom_command(
    OUTPUT ${target}.checked
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" "-DVISIBLE=${visible}" -DPART=${target}
            -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_includes.cmake
    DEPENDS ${files}
    COMMENT "Checking the includes of ${folder}" VERBATIM)
  set(first ${target}.checked)

  list(FILTER files INCLUDE REGEX "\\.proto$")
  set(generated ${PROJECT_BINARY_DIR}/generated)
  foreach(proto IN LISTS files)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${proto})
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${generated}/${name})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
      COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR} --cpp_out=${generated} ${proto}
      DEPENDS ${proto})
    list(APPEND first ${stem}.cc)
    target_sources(${target} PRIVATE ${stem}.cc)
    target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
    target_link_libraries(${target} PUBLIC protobuf::libprotobuf-lite)
  endforeach()
  # In the library itself, these commands would wait until the parts that it uses are built.
  add_custom_target(${target}_first DEPENDS ${first})
  add_dependencies(${target} ${target}_first)
endfunction()
