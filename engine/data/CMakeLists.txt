pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)

cleave_layer(cleave_data
  PUBLIC cleave_framework
  PRIVATE ZLIB::ZLIB PkgConfig::ZSTD nlohmann_json::nlohmann_json)
add_library(Cleave::data ALIAS cleave_data)
