# The backend has its own copy of what it needs from the other layers, and exports one symbol.
function(cleave_cuda_backend target)
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc ${folder}/*.cu)
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(${target} PRIVATE cleave_operators)
  target_compile_definitions(${target} PRIVATE CLEAVE_VERSION="${PROJECT_VERSION}")
  target_link_options(${target} PRIVATE LINKER:--version-script=${folder}/exports.map
                                        LINKER:--no-undefined)
endfunction()

# nvcc does not know the host compiler's options.
get_directory_property(host_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
# Without contraction, an update has the bits that it has on the CPU. fmt 9 underrates nvcc.
set(nvcc_options -DFMT_USE_CONSTEXPR=1 --extended-lambda --expt-relaxed-constexpr --fmad=false
                 --Werror=cross-execution-space-call -Xcompiler=-ffp-contract=off)

cleave_cuda_backend(cleave_cuda)
target_compile_options(cleave_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>"
                                           "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
target_link_libraries(cleave_cuda PRIVATE CUDA::cudart_static CUDA::cublas)
# clang-tidy reads this source as the emulator compiles it.
set_target_properties(cleave_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                                             EXPORT_COMPILE_COMMANDS OFF)

install(TARGETS cleave_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(TARGETS cleave_cuda LIBRARY DESTINATION cleave COMPONENT python EXCLUDE_FROM_ALL)
