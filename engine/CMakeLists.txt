add_subdirectory(data)

cleave_layer(cleave
  PUBLIC cleave_framework cleave_operators
  EXCLUDE data/)
add_library(Cleave::cleave ALIAS cleave)
