cleave_part(cleave_formats formats
  USES cleave_runtime
  PRIVATE absl::strings ${CLEAVE_ISAL} ${CLEAVE_ZSTD} ${CLEAVE_SIMDJSON} ${CLEAVE_UTF8PROC}
          ${CLEAVE_RDKAFKA})
