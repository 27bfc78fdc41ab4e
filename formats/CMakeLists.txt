cleave_layer(cleave_formats
  PUBLIC cleave_framework
  PRIVATE absl::strings ${CLEAVE_ISAL} ${CLEAVE_ZSTD} ${CLEAVE_SIMDJSON} ${CLEAVE_UTF8PROC})
