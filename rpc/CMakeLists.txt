cleave_layer(cleave_rpc PUBLIC cleave_framework Threads::Threads PRIVATE cleave_grpc)
