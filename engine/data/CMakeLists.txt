cleave_layer(cleave_data
  PUBLIC cleave_framework
  PRIVATE ZLIB::ZLIB ${CLEAVE_ZSTD} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
add_library(Cleave::data ALIAS cleave_data)
