cleave_part(cleave_operators operators USES cleave_runtime EXCLUDE cuda)

# Products need fused multiply-adds, and are not among the updates that contraction would disturb.
set_source_files_properties(math/gemm.cc math/gemm_skipping.cc
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=fast SKIP_PRECOMPILE_HEADERS ON)
