cleave_layer(cleave_data
  PUBLIC cleave_framework cleave_formats
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::node_hash_map ZLIB::ZLIB $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
add_library(Cleave::data ALIAS cleave_data)
# Two words that are copied as one wait for all stores before them, which here miss the cache.
target_compile_options(cleave_data PRIVATE -fno-tree-slp-vectorize)
