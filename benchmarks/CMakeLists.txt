# All these are built only on request.
foreach(name row_updates exchanges row_stores)
  add_executable(${name} EXCLUDE_FROM_ALL contestants/${name}.cc)
  target_link_libraries(${name} PRIVATE cleave)
endforeach()
target_link_libraries(exchanges PRIVATE cleave_grpc)
target_link_libraries(row_stores PRIVATE rocksdb)

# The floor is built for the machine at hand: it is a peer, not a part of Cleave.
find_library(CLEAVE_DNNL dnnl)
find_program(CLEAVE_GRPC_PLUGIN grpc_cpp_plugin)
if(NOT CLEAVE_DNNL OR NOT CLEAVE_GRPC_PLUGIN)
  return()
endif()

set(generated floor.pb.cc floor.grpc.pb.cc)
add_custom_command(
  OUTPUT ${generated}
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR}/contestants --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=${CLEAVE_GRPC_PLUGIN} floor.proto
  DEPENDS contestants/floor.proto)
add_custom_target(floor_protocol ALL DEPENDS ${generated})

add_executable(floor EXCLUDE_FROM_ALL contestants/floor.cc ${generated})
set_target_properties(floor PROPERTIES UNITY_BUILD OFF)
add_dependencies(floor floor_protocol)
target_include_directories(floor SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(floor PRIVATE -O3 -march=native -ffast-math -ffp-contract=fast)
target_link_options(floor PRIVATE -ffast-math)
target_link_libraries(floor PRIVATE ${CLEAVE_DNNL} cleave_grpc protobuf::libprotobuf)
