include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(absl CONFIG)
find_dependency(fmt)
find_dependency(Protobuf)
find_dependency(ZLIB)

include(${CMAKE_CURRENT_LIST_DIR}/CleaveTargets.cmake)
