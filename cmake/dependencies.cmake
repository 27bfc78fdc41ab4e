find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(Protobuf REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

# Debian's shared gRPC has process-wide symbols that crash beside the copies in grpcio and
# TensorFlow, so gRPC itself is linked statically. What it needs in turn stays shared.
# Neither of gRPC's own descriptions serves: pkg-config takes over a minute to walk Abseil's
# packages, and the CMake package names only the shared libraries.
find_package(absl CONFIG REQUIRED)
add_library(cleave_grpc INTERFACE)
foreach(name IN ITEMS grpc++ grpc gpr address_sorting upb)
  find_library(CLEAVE_${name}_ARCHIVE lib${name}.a REQUIRED)
  target_link_libraries(cleave_grpc INTERFACE ${CLEAVE_${name}_ARCHIVE})
endforeach()
target_link_libraries(cleave_grpc INTERFACE
  absl::cord absl::flat_hash_map absl::random_random absl::statusor absl::str_format
  absl::synchronization absl::time absl::variant cares re2 ssl crypto ZLIB::ZLIB)
