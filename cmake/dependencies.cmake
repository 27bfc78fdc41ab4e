# Finds all that the build needs, and names all that is missing in one message.
set(missing)

macro(cleave_need_package debian_name package)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${debian_name})
  endif()
endmacro()

# `kind` is library, file or program. The path of re2 goes into CLEAVE_RE2, and so on.
macro(cleave_need debian_name kind)
  foreach(name IN ITEMS ${ARGN})
    string(MAKE_C_IDENTIFIER CLEAVE_${name} found)
    string(TOUPPER ${found} found)
    cmake_language(CALL find_${kind} ${found} ${name})
    if(NOT ${found})
      list(APPEND missing ${debian_name})
    endif()
  endforeach()
endmacro()

find_package(Threads REQUIRED)
cleave_need_package(libabsl-dev absl CONFIG)
cleave_need_package(libeigen3-dev Eigen3 3.4 NO_MODULE)
cleave_need_package(libfmt-dev fmt)
cleave_need_package(g++ OpenMP)
cleave_need_package(libprotobuf-dev Protobuf)
cleave_need_package(nlohmann-json3-dev nlohmann_json)
cleave_need_package(zlib1g-dev ZLIB)
cleave_need(libaio-dev library aio)
cleave_need(libboost1.74-dev file boost/beast.hpp)
cleave_need(libc-ares-dev library cares)
cleave_need(libcurl4-openssl-dev library curl)
cleave_need(libdnnl-dev library dnnl)
cleave_need(libfast-float-dev file fast_float/fast_float.h)
cleave_need(libgrpc++-dev library libgrpc++.a libgrpc.a libgpr.a libaddress_sorting.a libupb.a)
cleave_need(libisal-dev library isal)
cleave_need(libpugixml-dev library pugixml)
cleave_need(librdkafka-dev library rdkafka)
cleave_need(libre2-dev library re2)
cleave_need(libsimdjson-dev library simdjson)
cleave_need(libssl-dev library ssl crypto)
cleave_need(libutf8proc-dev library utf8proc)
cleave_need(libxxhash-dev library xxhash)
cleave_need(libzstd-dev library zstd)
cleave_need(prometheus-cpp-dev library prometheus-cpp-pull prometheus-cpp-core)
cleave_need(protobuf-compiler program protoc)
if(NOT SKBUILD)
  cleave_need(libcli11-dev file CLI/CLI.hpp)
endif()
if(CLEAVE_BUILD_PYTHON)
  cleave_need_package(python3-dev Python 3.11 COMPONENTS Interpreter Development.Module)
endif()

if(missing)
  list(REMOVE_DUPLICATES missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Cleave cannot be built without these packages, as Debian names them:\n"
                      "  apt-get install ${missing}")
endif()

set(CLEAVE_EIGEN $<BUILD_INTERFACE:Eigen3::Eigen>)
set(CLEAVE_JSON $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Debian's shared gRPC has process-wide symbols that crash beside the copies in grpcio and
# TensorFlow, so gRPC itself is linked statically. What it needs in turn stays shared.
# Neither of gRPC's own descriptions serves: pkg-config takes over a minute to walk Abseil's
# packages, and the CMake package names only the shared libraries.
add_library(cleave_grpc INTERFACE)
target_link_libraries(cleave_grpc INTERFACE
  ${CLEAVE_LIBGRPC___A} ${CLEAVE_LIBGRPC_A} ${CLEAVE_LIBGPR_A} ${CLEAVE_LIBADDRESS_SORTING_A}
  ${CLEAVE_LIBUPB_A}
  absl::cord absl::flat_hash_map absl::random_random absl::statusor absl::str_format
  absl::synchronization absl::time absl::variant
  ${CLEAVE_CARES} ${CLEAVE_RE2} ${CLEAVE_SSL} ${CLEAVE_CRYPTO} ZLIB::ZLIB)
