# What `cmake --install` gives to find_package(Cleave).
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Cleave)

set_target_properties(cleave_data PROPERTIES EXPORT_NAME data)
get_property(parts GLOBAL PROPERTY CLEAVE_PARTS)
install(TARGETS cleave cleave_grpc ${parts}
        EXPORT CleaveTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT CleaveTargets NAMESPACE Cleave:: DESTINATION ${package_folder})

write_basic_package_version_file(CleaveConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/CleaveConfig.cmake ${PROJECT_BINARY_DIR}/CleaveConfigVersion.cmake
        DESTINATION ${package_folder})

configure_file(cmake/install_headers.cmake.in install_headers.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/install_headers.cmake)
