# Nearly every part needs these. The library is there only to own them.
add_library(cleave_headers OBJECT EXCLUDE_FROM_ALL base/hash.cc)
target_link_libraries(cleave_headers PRIVATE fmt::fmt)
target_include_directories(cleave_headers PRIVATE ${PROJECT_SOURCE_DIR})
target_precompile_headers(cleave_headers PRIVATE <algorithm> <chrono> <cmath> <filesystem>
                          <fmt/format.h> <functional> <map> <mutex> <set> <variant>)

cleave_part(cleave_base framework/base PUBLIC absl::function_ref fmt::fmt Threads::Threads
  PRIVATE ${CLEAVE_EIGEN} ${CLEAVE_XXHASH} absl::strings absl::time ${CLEAVE_CRYPTO} ${CLEAVE_CURL}
          ${CLEAVE_JSON} ${CLEAVE_PUGIXML})
cleave_part(cleave_ir framework/ir USES cleave_base SCALAR)
cleave_part(cleave_tables framework/tables USES cleave_ir PUBLIC absl::btree PRIVATE absl::cleanup ${CLEAVE_AIO})
cleave_part(cleave_runtime framework/runtime USES cleave_tables PRIVATE ${CMAKE_DL_LIBS} ${CLEAVE_JSON})
cleave_part(cleave_checkpoints framework/checkpoints USES cleave_runtime PRIVATE ${CLEAVE_JSON})
target_compile_definitions(cleave_runtime PRIVATE CLEAVE_VERSION="${PROJECT_VERSION}")
