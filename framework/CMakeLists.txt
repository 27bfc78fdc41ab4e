cleave_layer(cleave_framework
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE ${CLEAVE_XXHASH} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
