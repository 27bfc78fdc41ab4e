cleave_part(cleave_data engine/data
  USES cleave_formats
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::node_hash_map ZLIB::ZLIB ${CLEAVE_JSON})
# Two words that are copied as one wait for all stores before them, which here miss the cache.
target_compile_options(cleave_data PRIVATE -fno-tree-slp-vectorize)
add_library(Cleave::data ALIAS cleave_data)
cleave_part(cleave_build engine/build HEADERS engine/transpile.h
  USES cleave_operators cleave_transpiler cleave_client SCALAR)
cleave_part(cleave_grow engine/grow USES cleave_build SCALAR)
cleave_part(cleave_job engine/job HEADERS engine/cluster.h engine/job.h engine/pserver.h
  USES cleave_build cleave_copies cleave_transport
  PRIVATE absl::strings ${CLEAVE_PROMETHEUS_CPP_PULL} ${CLEAVE_PROMETHEUS_CPP_CORE} SCALAR)
cleave_part(cleave_serve engine/serve HEADERS engine/checkpoint.h engine/predictor.h
  USES cleave_data cleave_job PRIVATE ${CLEAVE_JSON} SCALAR)
cleave_part(cleave_kvstore engine/kvstore HEADERS engine/kvstore.h USES cleave_job
  PRIVATE absl::cleanup)
cleave_part(cleave_train engine/train HEADERS engine/bad_batch.h engine/executor.h engine/trainer.h
  USES cleave_data cleave_grow cleave_job PRIVATE absl::cleanup SCALAR)
cleave_part(cleave_endpoint engine/endpoint HEADERS engine/model_server.h USES cleave_serve cleave_job
  PRIVATE absl::strings cleave_grpc ${CLEAVE_CRYPTO} ${CLEAVE_JSON} ${CLEAVE_PROMETHEUS_CPP_CORE}
          ${CLEAVE_SIMDJSON} SCALAR)
target_compile_definitions(cleave_endpoint PRIVATE CLEAVE_VERSION="${PROJECT_VERSION}")
# Each has a large library to itself, and a program that parses only requests needs neither.
set_source_files_properties(endpoint/grpc_listener.cc endpoint/http_listener.cc
  endpoint/model_server.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(cleave INTERFACE)
target_link_libraries(cleave INTERFACE cleave_endpoint cleave_kvstore cleave_serve cleave_train)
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
