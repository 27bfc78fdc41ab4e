cleave_layer(cleave_framework
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE ${CLEAVE_XXHASH} ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_property(SOURCE runtime/device.cc PROPERTY COMPILE_DEFINITIONS CLEAVE_VERSION="${PROJECT_VERSION}")
