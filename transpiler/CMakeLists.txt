cleave_part(cleave_transpiler transpiler USES cleave_ir SCALAR)
