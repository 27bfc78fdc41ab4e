cleave_part(cleave_operators operators USES cleave_runtime PRIVATE ${CLEAVE_EIGEN} ${CMAKE_DL_LIBS}
  EXCLUDE "(cuda|onednn)")

function(compile_with options)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${options}" SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# Products need fused multiply-adds, and are not among the updates that contraction would disturb.
compile_with(-ffp-contract=fast math/gemm_dense.cc math/gemm_skipping.cc)

# Unless these are optimized, they leave shared copies of functions that an older CPU cannot run.
set(packets -O2 -Wno-ignored-attributes $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512vl -mavx512dq -mavx512bw)
endif()
compile_with("${packets}" math/packets_baseline.cc)
compile_with("${packets};${avx2}" math/packets_avx2.cc)
compile_with("${packets};${avx512}" math/packets_avx512.cc)

# Loaded for the first product in bfloat16.
add_library(cleave_onednn MODULE onednn/library.cc)
target_include_directories(cleave_onednn PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(cleave_onednn PRIVATE ${CLEAVE_DNNL} ${OpenMP_CXX_LIBRARIES})
install(TARGETS cleave_onednn LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(TARGETS cleave_onednn LIBRARY DESTINATION cleave COMPONENT python EXCLUDE_FROM_ALL)
