add_subdirectory(data)

cleave_layer(cleave
  PUBLIC cleave_framework cleave_operators cleave_transpiler cleave_rpc cleave_data
  EXCLUDE data/)
add_library(Cleave::cleave ALIAS cleave)
