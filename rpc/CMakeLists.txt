cleave_layer(cleave_rpc
  PUBLIC cleave_framework Threads::Threads protobuf::libprotobuf-lite
  PRIVATE cleave_grpc)
target_include_directories(cleave_rpc SYSTEM INTERFACE
                           $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/generated>)
