if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CLEAVE_CCACHE ccache)
if(CLEAVE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With relative paths, checkouts in different folders share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros ${CLEAVE_CCACHE})
endif()

find_program(CLEAVE_MOLD mold)
if(CLEAVE_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

# Contraction would round a vector loop and its scalar tail differently, and so make an element's
# update depend on its place in a slice.
add_compile_options(-ffp-contract=off)
# These change no result, and let loops with roots and comparisons be vectorized.
add_compile_options(-fno-math-errno -fno-trapping-math)

# GCC 12 warns falsely about std::string's operator+ (-Wrestrict, -Wstringop-overflow), and takes the
# files of a unity build for headers (-Wsubobject-linkage).
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    "$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-stringop-overflow;-Wno-subobject-linkage>")
