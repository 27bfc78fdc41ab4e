cleave_layer(cleave_framework
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE PkgConfig::XXHASH nlohmann_json::nlohmann_json)
